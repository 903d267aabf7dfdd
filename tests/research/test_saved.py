"""What users store comes back to the bit, in this release and in every later one."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from dsv4_jax import research
from dsv4_jax.config.saving import write_lines
from tests.research.toys import TOKENIZER, Bigrams

VERSION_1 = Path(__file__).with_name("version1")  # never written again


def test_scores_of_version_1_load():
    run = research.Run.load(VERSION_1 / "scores.jsonl")
    (sample,), (score,) = run.samples, run.scores
    assert (run.name, "".join(sample.pieces)) == ("scores.jsonl (nano)", "The otter sings.")
    assert (sample.context, sample.continuation) == ((268, 715), (780, 55))
    assert (
        score.logprobs.tolist()
        == run.sends[1][0].logprobs.tolist()
        == [-4.569143772125244, -0.0003100152825936675]
    )
    assert score.top_token_ids.tolist() == [[847, 813], [55, 388]]
    assert score.trace.experts[4].tolist() == [[7, 6], [6, 3], [1, 5]]
    assert score.trace.picks[3].shape == (3, 64)
    assert score.trace.hidden_states[4][2, 3, :2].tolist() == [-4.0625, 4.9375]


def test_an_evaluation_of_version_1_loads():
    evaluation = research.Evaluation.load(VERSION_1 / "eval.jsonl")
    assert evaluation.setup == "5-shot plain text, greedy, at most 256 tokens"
    assert evaluation.marked[0][:2] == ("What is 95 - 64?", "31")
    assert evaluation.marked[0][3:] == (False, "31", "31", True, True)
    assert (len(evaluation.marked), evaluation.accuracy()) == (2, 1)


@pytest.mark.parametrize("top", [0, 3, -1])
def test_a_run_comes_back_to_the_bit(tmp_path, top):
    run = research.score(Bigrams(), ["é🦦 sings"], top_logprobs=top, repeats=2, tokenizer=TOKENIZER)
    run.save(tmp_path / "run.jsonl")
    loaded = research.Run.load(tmp_path / "run.jsonl")
    assert (loaded.samples, loaded.samples[0].pieces) == (run.samples, run.samples[0].pieces)
    np.testing.assert_equal(*([dataclasses.asdict(x[0]) for x in y.sends] for y in (loaded, run)))


def test_a_trace_comes_back_to_the_bit(tmp_path):
    run = research.Run.load(VERSION_1 / "scores.jsonl")
    run.save(tmp_path / "run.jsonl")
    again = research.Run.load(tmp_path / "run.jsonl")
    np.testing.assert_equal(vars(again.scores[0].trace), vars(run.scores[0].trace))


LEAST = {"context": [5], "continuation": [6, 7], "logprobs": [-1.5, -np.inf]}


def test_another_program_need_write_only_ids_and_values(tmp_path):
    record = LEAST | {"trace": {"experts": {"1": [[0, 1], [2, 3]]}}}
    (file := tmp_path / "trainer.jsonl").write_text(json.dumps(record))
    (score,) = research.Run.load(file).scores
    assert score.logprobs.tolist() == [-1.5, -9999]
    assert score.trace.experts[1].tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2 of dsv4-scores"),
        ({"format": "dsv4-eval"}, "a record of dsv4-eval"),
        ({"logprobs": [-1, -2, -3]}, r"2 tokens were to be scored, but logprobs is \(3,\)"),
        ({"logprobs": [-1, None]}, "logprobs: it must hold only numbers"),
        ({"logprobs": [1.5, 2.5]}, "1.5 is no log-probability"),
        ({"top_token_ids": [[1], [2]]}, "differ in shape"),
        ({"pieces": ["a"]}, "3 tokens but 1 pieces"),
        ({"repeats": [{}]}, "missing"),
        ({"trace": {"experts": {"1": [[0, 1]]}}}, "there are 2 rows"),
        ({"trace": {"picks": {"1": {"shape": [2, 2], "base64": "AAAA"}}}}, "picks: "),
    ],
)
def test_a_damaged_record_is_named(tmp_path, change, message):
    (file := tmp_path / "run.jsonl").write_text(
        f"{json.dumps(LEAST)}\n{json.dumps(LEAST | change)}"
    )
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        research.Run.load(file)


def test_a_write_that_is_interrupted_leaves_the_old_file_and_no_other(tmp_path):
    (file := tmp_path / "run.jsonl").write_text("old")

    def lines():
        yield "new"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_lines(file, lines(), overwrite=True)
    assert ([*tmp_path.iterdir()], file.read_text()) == ([file], "old")
