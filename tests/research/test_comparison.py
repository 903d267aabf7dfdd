"""The measures against their definitions, the verdicts, the thresholds and the report."""

import dataclasses
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pytest

from dsv4_jax import Trace, research
from dsv4_jax.research.comparison import report
from serving.cli import main
from tests.research.toys import LOGITS, TOKENIZER, Bigrams

PROMPTS = np.random.default_rng(1).integers(1024, size=(6, 80)).tolist()


def shaken(size, seed=0):
    """Each batch size gives other values, as on a server that is not batch-invariant."""

    def edit(logits, tokens, batch):
        logits += np.random.default_rng([seed, batch, *tokens]).normal(0, size, logits.shape)

    return edit


def broken_from(prompt, row):
    def edit(logits, tokens, batch):
        if tokens == PROMPTS[prompt]:
            logits[row:] *= 1.5

    return edit


def test_the_measures_are_their_definitions():
    other = LOGITS[PROMPTS[0][:-1]]
    shaken(1)(other, PROMPTS[0], 1)
    p, q = (np.asarray(jax.nn.log_softmax(x), float) for x in (LOGITS[PROMPTS[0][:-1]], other))
    exact, rows = (np.exp(p) * (p - q)).sum(1), np.arange(79)
    gaps = [
        research.compare(Bigrams(), Bigrams(shaken(1)), PROMPTS[:1], top_logprobs=top).gap
        for top in (-1, 20, 0)
    ]
    np.testing.assert_allclose(gaps[0].differences, (q - p)[rows, PROMPTS[0][1:]], atol=1e-5)
    np.testing.assert_allclose(gaps[0].kls, exact, atol=1e-5)
    assert 0 < gaps[0].top1 == gaps[1].top1 == (p.argmax(1) == q.argmax(1)).mean() < 1
    assert gaps[0].kl > gaps[1].kl > gaps[2].kl > 0
    assert all((gap.kls <= exact + 1e-5).all() for gap in gaps)


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ({}, {}, "identical"),
        ({}, {"edit": shaken(1e-5)}, "within tolerance"),
        ({}, {"edit": shaken(0.1)}, "within noise"),
        ({"edit": shaken(0.1)}, {"edit": shaken(0.1, seed=1)}, "within noise"),
        ({"edit": shaken(0.01)}, {"edit": broken_from(2, 30)}, "different"),
    ],
)
def test_a_difference_is_set_against_each_side_s_own_noise(a, b, verdict):
    found = research.compare(Bigrams(**a), Bigrams(**b), PROMPTS)
    assert found.verdict == verdict
    assert (found.noise_a.max > 0) == bool(a)
    first = found.first_divergence
    assert (first and first[:3]) == ((2, 31, PROMPTS[2][31]) if verdict == "different" else None)


def test_a_steady_error_does_not_hide_under_rare_noise():
    a, b = (research.score(Bigrams(), PROMPTS, repeats=2) for _ in range(2))
    a.sends[1][0].logprobs[0] -= 1
    for score in (*b.sends[0], *b.sends[1]):
        score.logprobs -= 0.1
    found = research.compare(a, b)
    assert (found.verdict, found.first_divergence) == ("different", None)
    assert "no one token stands out" in str(found)


@pytest.mark.parametrize(
    ("prompts", "batches"), [(6, [6, *[1] * 6, 4, 2]), (2, [2, 1, 1, 4]), (1, [1, 1, 2])]
)
def test_repeats_come_in_other_batches_however_few_the_prompts(prompts, batches):
    a, b = Bigrams(shaken(0.1)), Bigrams(shaken(0.1, seed=1))
    assert research.compare(a, b, PROMPTS[:prompts]).verdict == "within noise"
    assert a.batches == batches


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda scores: scores[1:], "1 prompts were sent, and 0 came back"),
        (
            lambda scores: [dataclasses.replace(x, logprobs=x.logprobs[1:]) for x in scores],
            "79 tok",
        ),
        (
            lambda scores: [dataclasses.replace(x, token_ids=x.token_ids + 1) for x in scores],
            "Other",
        ),
    ],
)
def test_any_source_must_score_the_tokens_that_it_was_sent(spoil, message):
    class Spoilt(Bigrams):
        def score(self, *pairs, **options):
            return spoil(super().score(*pairs, **options))

    with pytest.raises(ValueError, match=f"prompt 0, in Spoilt: {message}"):
        research.compare(Bigrams(), Spoilt(), PROMPTS)


def traced_run(edit=lambda trace: None):
    run = research.score(Bigrams(), [PROMPTS[0][:5]])
    trace = run.scores[0].trace = Trace(
        experts={layer: np.tile([0, 1], (4, 1)) for layer in range(3)},
        picks={1: np.tile([0, 1, -1], (4, 1))},
        hidden_states={layer: np.ones((4, 2, 8), np.float32) for layer in range(3)},
    )
    edit(trace)
    return run


def test_choices_are_sets_and_a_layer_picks_before_it_routes():
    def edit(trace):
        trace.experts[0][:] = [1, 0]
        trace.experts[1][0] = trace.experts[2][0] = [0, 5]
        trace.picks[1][3] = [0, 2, 3]
        trace.hidden_states[0] += 1e-6
        trace.hidden_states[1] += 2**-16
        trace.hidden_states[2][1] *= 1.5

    found = research.compare(traced_run(), traced_run(edit))
    assert (found.first_layer, found.first_choice) == (1, (1, "picks", 0, 3, [1], [2, 3]))
    assert [x[1:3] for x in found.layers] == [(None, 0), (0.25, 0.25), (None, 0.25)]
    assert found.layers[2][3:5] == pytest.approx((0.25, 0.5))
    assert "jumps 16,384-fold in layer 2" in str(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": PROMPTS[2:3]}, "no scores for the token ids of prompt 0"),
        ({"trace": True}, "holds no traces"),
        ({"replay": True}, "Swap the sides"),
        ({"repeats": 0}, "repeats must be at least 1"),
        ({"tolerance": np.nan}, "tolerance must be a number"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_a_side_runs(options, message):
    with pytest.raises(ValueError, match=message):
        research.compare(source := Bigrams(), research.score(Bigrams(), PROMPTS[:2]), **options)
    assert not source.batches


def test_a_saved_side_is_matched_by_its_tokens():
    saved = research.score(Bigrams(), PROMPTS[::-1])
    assert research.compare(Bigrams(), saved, PROMPTS[:3]).verdict == "identical"


@pytest.fixture
def saved_sides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    research.score(Bigrams(), PROMPTS).save("a.jsonl")
    research.score(Bigrams(broken_from(2, 30)), PROMPTS).save("b.jsonl")
    research.score(Bigrams(), PROMPTS, top_logprobs=0).save("bare.jsonl")


@pytest.mark.parametrize(
    ("arguments", "passes"),
    [
        ("a.jsonl", True),
        ("b.jsonl", False),
        ("b.jsonl --tolerance=50", True),
        ("b.jsonl --max-diff=50 --max-mean-diff=1 --max-kl=1 --min-top1=1", True),
        ("b.jsonl --max-diff=1", False),
        ("b.jsonl --max-diff=50 --max-mean-diff=0.01", False),
        ("b.jsonl --max-kl=0.001", False),
        ("bare.jsonl --min-top1=0.5", False),
    ],
)
def test_the_command_exits_with_1_past_a_threshold(saved_sides, capsys, arguments, passes):
    command = ["compare", "a.jsonl", *arguments.split(), "--no-report"]
    if passes:
        assert main(command) == 0
    else:
        with pytest.raises(SystemExit, match="1"):
            main(command)
    assert "Top-1 agreement" in capsys.readouterr().out


def test_a_report_never_replaces_a_file_unless_asked(saved_sides):
    Path("compare.html").write_text("mine")
    command = ["compare", "a.jsonl", "a.jsonl"]
    assert (main(command), main([*command, "--report=compare.html"])) == (0, 2)
    assert Path("compare.html").read_text() == "mine"
    assert main([*command, "--report=compare.html", "--overwrite"]) == 0
    assert Path("compare.html").read_text() == Path("compare-2.html").read_text()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_token_text_stays_text_and_the_report_needs_no_other_file(tmp_path):
    hostile = '<script>alert(1)</script><b onclick="x">&amp; $a $$ \x1b\u202e'
    a, b = (
        research.score(source, ["The otter sings."], tokenizer=TOKENIZER)
        for source in (Bigrams(), Bigrams(shaken(1)))
    )
    (sample,), a.name = a.samples, hostile
    a.samples = [dataclasses.replace(sample, pieces=(hostile,) * len(sample), where=hostile)]
    research.compare(a, b).save_report(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert not {"script", "b", "link", "a"} & page.tags
    assert (hostile[:-2] + r"\x1b\u202e") * len(sample) in page.text
    assert not {"\x1b", "\u202e"} & set(page.text)
    assert [value[:15] for key, value in page.attributes if key == "src"] == ["data:image/png;"]
    assert ("id", "first") in page.attributes


def test_a_long_report_keeps_the_worst_tokens(monkeypatch):
    monkeypatch.setattr(report, "MOST_TOKENS", 20)
    found = research.compare(Bigrams(), Bigrams(broken_from(4, 60)), PROMPTS, repeats=1)
    page, worst = Page(report.report(found)), found.token(found.gap.sizes.argmax())
    titles = [value for key, value in page.attributes if key == "title"]
    assert (len(titles), "454 tokens are left out" in page.text) == (20, True)
    assert any(
        title.startswith(f"position {worst.position}, id {worst.token_id}") for title in titles
    )
