"""With `lm_eval`, prompts and marks are those of lm-eval's gsm8k task. A thought has room."""

import json
import os
import re

import pytest

from dsv4_jax import research
from serving.cli import main
from tests.research.toys import TOKENIZER, serving
from tests.serving.test_clients import program, run

# The reference, a reply, and lm-eval's strict-match and flexible-extract. See the slow test.
MARKS = [
    ("18", "So 9 * 2.\n#### 18", True, True),
    ("18", "#### 18.00", False, False),
    ("18", "#### $18", False, True),
    ("18", "#### 18.", True, True),
    ("18", "####18", False, True),
    ("18", "####  18", False, True),
    ("18", "#### 18 eggs in 2 boxes", True, False),
    ("18", "#### eighteen\n#### 18", True, True),
    ("18", "It is 18...", False, False),
    ("18", "It is 18, or so... Yes", False, False),
    ("18", "", False, False),
    ("1,200", "#### 1200", True, True),
    ("1200", "#### 1,200", True, True),
    ("3", "It is 5-3", False, False),
    ("-3", "#### -3", True, True),
    ("-3", "#### \N{MINUS SIGN}3", False, False),
]
TEST = [
    {"question": f"Problem {n}? ", "answer": f"Work.\n#### {row[0]}"} for n, row in enumerate(MARKS)
]
TRAIN = [{"question": f"Example {n}?", "answer": f"Work.\n#### {n}"} for n in range(40)]
# The numbers in the first two prompts, with examples from TRAIN and from TEST itself.
RECORDED = pytest.mark.exhaustive(
    reason="CI checks the examples that lm-eval draws from this split"
)
DRAWN = {
    "train": [[28, 7, 0, 5, 37, 0], [2, 5, 6, 22, 15, 1]],
    "test": [[14, 1, 15, 9, 13, 0], [2, 12, 5, 3, 0, 1]],
}


def answering(bodies):
    def answer(body, headers):
        given = body["prompt"]
        text = given if isinstance(given, str) else TOKENIZER.decode(given)
        number = int(re.findall(r"Problem (\d+)", text)[-1])
        bodies[number] = (text, body["stop"], body["max_tokens"], body["temperature"])
        return {"choices": [{"index": 0, "text": MARKS[number][1], "finish_reason": "stop"}]}

    return serving(answer)


def ours(split):
    with answering(bodies := {}) as url:
        fewshot = TRAIN if split == "train" else None
        return research.evaluate(
            url, TEST, fewshot=fewshot, lm_eval=True, tokenizer=TOKENIZER
        ), bodies


@pytest.mark.parametrize("split", DRAWN)
def test_examples_are_drawn_and_replies_marked_as_lm_eval_does(split):
    evaluation, bodies = ours(split)
    assert [(x.strict, x.flexible) for x in evaluation.marked] == [row[2:] for row in MARKS]
    drawn = [[*map(int, re.findall(r"(\d+)\?", bodies[number][0]))] for number in (0, 1)]
    assert drawn == DRAWN[split]
    assert re.fullmatch(r"Question: .*\n\nQuestion: Problem 0\? \nAnswer:", bodies[0][0], re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", pytest.param("test", marks=RECORDED)])
def test_lm_eval_itself_sends_the_same_requests_and_gives_the_same_marks(tmp_path, split):
    lm_eval = program("lm_eval")
    locate = "import importlib.util as u; print(u.find_spec('lm_eval').origin)"
    package = os.path.dirname(run(program("python"), "-c", locate).strip())
    for name, records in {"train": TRAIN, "test": TEST}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    task = {
        "include": f"{package}/tasks/gsm8k/gsm8k.yaml",
        "task": "local",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"train": "train.jsonl", "test": "test.jsonl"}},
        "fewshot_split": split,
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    flags = "--model local-completions --tasks local --include_path . --log_samples -o out"
    with answering(theirs := {}) as url:
        model = f"base_url={url}/v1/completions,tokenizer_backend=None,tokenized_requests=False"
        run(lm_eval, *flags.split(), "--model_args", model, cwd=tmp_path, env=os.environ | offline)

    evaluation, bodies = ours(split)
    assert bodies == theirs
    (samples,) = tmp_path.glob("out/**/samples_local_*.jsonl")
    rows = [*map(json.loads, samples.read_text().splitlines())]
    for metric, name in {"strict": "strict-match", "flexible": "flexible-extract"}.items():
        marks = {row["doc_id"]: row["exact_match"] for row in rows if row["filter"] == name}
        assert marks == {n: getattr(each, metric) for n, each in enumerate(evaluation.marked)}


def test_saved_results_keep_their_rules_and_pair_only_with_the_same(tmp_path, capsys):
    (problems := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, TEST)))
    saved = tmp_path / "saved.jsonl"
    with answering({}) as url:
        command = ["eval", str(problems), f"--model={url}", f"--tokenizer={TOKENIZER.path}"]
        assert main([*command, "--lm-eval", f"--output={saved}"]) == 0
        assert main([*command, "--lm-eval", f"--baseline={saved}"]) == 0
        assert main([*command, f"--baseline={saved}"]) == 2
    assert "has lm-eval's rules" in capsys.readouterr().err
    assert research.Evaluation.load(saved).accuracy() == 7 / 16


@pytest.mark.parametrize("max_model_len", [None, 1000])
def test_a_thought_gets_room_as_far_as_the_context_holds(max_model_len):
    sent = []

    def answer(body, headers):
        sent.append((body["max_tokens"], len(body["prompt"])))
        return {"choices": [{"text": "Question: a</think>#### 18", "finish_reason": "stop"}]}

    with serving(answer, max_model_len=max_model_len) as url:
        for options in ({}, {"max_tokens": 9, "thinking": True}, {"thinking": True}):
            evaluation = research.evaluate(url, TEST[:1], tokenizer=TOKENIZER, **options)
    room = max_model_len - sent[2][1] if max_model_len else 16_384
    assert ([limit for limit, _ in sent], evaluation.accuracy()) == ([256, 9, room], 1)
