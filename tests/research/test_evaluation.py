"""How replies are marked, how problems are asked, and how two runs are paired."""

import json
import re

import pytest

from dsv4_jax import research
from dsv4_jax.research.evaluation import mark
from dsv4_jax.research.evaluation.exam import Exam
from dsv4_jax.research.evaluation.results import wilson_interval
from dsv4_jax.research.sources.source import Reply
from dsv4_jax.research.sources.vocabulary import Vocabulary
from dsv4_jax.research.tasks import Problem
from serving.cli import main
from tests.research.toys import TOKENIZER, serving
from tests.text.guided import GLM

PROBLEMS = [{"question": f"Double {n}?", "answer": f"{n} + {n}.\n#### {2 * n}"} for n in range(30)]


@pytest.mark.parametrize(
    ("reference", "reply", "strict", "flexible"),
    [
        ("a\n#### 1,200", "So 3 * 400.\n#### 1200", True, True),
        ("a\n#### 1200", "#### $1,200.00.", True, True),
        ("a\n#### 1200", "She has $1,200.", False, True),
        ("a\n#### 12", "#### 12 eggs, in 2 boxes", True, False),
        ("a\n#### 12", "#### 12\n#### 13", True, False),
        ("a\n#### 12", "#### 120", False, False),
        ("a\n#### 12", "#### 12.5", False, False),
        ("a\n#### 12", "####", False, False),
        ("a\n#### 12", "", False, False),
        ("a\n#### 3", "It is 5-3", False, True),
        ("a\n#### 3", "#### -3", False, False),
        ("a\n#### -3", "#### \N{MINUS SIGN}3", True, True),
        ("a\n#### 0.5", "#### .50", True, True),
        ("a\n#### 3", "They are 1,2,3", False, True),
        ("a\n#### 1/2", "#### 1/2", True, True),
        ("a\n#### 1/2", "#### 1/3", False, False),
        ("72", " 72\n\n", True, True),
        ("72", "#### 72", True, True),
        ("72", "It is 72.", False, True),
        ("New York", "It is in new york.", False, True),
        ("New York", "York", False, False),
    ],
)
def test_marking(reference, reply, strict, flexible):
    problem = Problem("?", reference, reference.rpartition("#### ")[2])
    marked = mark(problem, Reply(reply, False), thinking=False)
    assert (marked.strict, marked.flexible) == (strict, flexible)


def test_a_thought_is_no_answer():
    problem, replies = Problem("?", "#### 2", "2"), ["#### 1</think>#### 2", "#### 2"]
    assert [mark(problem, Reply(x, False), thinking=True).strict for x in replies] == [True, False]


def doubler(wrong=(), prompts=None):
    def answer(body, headers):
        text = TOKENIZER.decode(body["prompt"])
        if prompts is not None:
            prompts.append(text)
        number = int(re.findall(r"Double (\d+)", text)[-1])
        reply = f"#### {2 * number + (number in wrong)}"
        return {"choices": [{"text": reply, "finish_reason": "length" if number == 29 else "stop"}]}

    return serving(answer)


def test_a_problem_is_never_its_own_example():
    with doubler(prompts=(prompts := [])) as url:
        research.evaluate(url, PROBLEMS, limit=2, num_fewshot=1, tokenizer=TOKENIZER)
        research.evaluate(url, PROBLEMS[:1], fewshot=PROBLEMS[7:8], chat=True, tokenizer=TOKENIZER)
    bos = "<｜begin▁of▁sentence｜>"
    assert sorted(prompts[:2]) == [
        f"{bos}Question: Double 0?\nAnswer: 0 + 0.\n#### 0\n\nQuestion: Double 1?\nAnswer:",
        f"{bos}Question: Double 1?\nAnswer: 1 + 1.\n#### 2\n\nQuestion: Double 0?\nAnswer:",
    ]
    assert re.search("User｜>Double 7.*#### 14.*User｜>Double 0", prompts[2], re.DOTALL)


@pytest.mark.parametrize(("chat", "opening"), [(False, "Question: "), (True, "<|user|>")])
def test_glm_is_asked_in_its_own_way(chat, opening):
    exam = Exam.of(PROBLEMS, None, 0, 1, chat=chat, thinking=False)
    prompt = GLM.decode(exam.prompts(Vocabulary(GLM))[0])
    assert prompt.startswith(f"[gMASK]<sop>{opening}Double 0?")


@pytest.mark.parametrize(
    ("gains", "losses", "p"),
    [(0, 0, 1), (3, 3, 1), (0, 6, 2 / 64), (9, 1, 22 / 1024), (0, 3000, 0)],
)
def test_the_p_value_is_the_binomial_s(gains, losses, p):
    assert research.Paired([0] * gains, [0] * losses).p_value == p


def test_the_interval_is_wilson_s():
    """Its ends are the accuracies from which the count lies 1.96 standard deviations away."""
    for end in wilson_interval(81, 263):
        assert abs(81 - 263 * end) / (263 * end * (1 - end)) ** 0.5 == pytest.approx(1.96, abs=1e-3)


def test_the_command_gates_on_accuracy_and_on_paired_losses(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = "\r\n\r\n".join(map(json.dumps, PROBLEMS))
    (tmp_path / "problems.jsonl").write_bytes(text.encode("utf-8-sig"))

    def run(model, *flags):
        command = ["eval", "problems.jsonl", f"--tokenizer={TOKENIZER.path}", "--model", model]
        try:
            status = main([*command, *flags])
        except SystemExit as exit:
            status = exit.code
        return status, " ".join("".join(capsys.readouterr()).split())

    with doubler(wrong={0}) as good, doubler(wrong=range(1, 10)) as bad:
        status, said = run(good, "-o", "good.jsonl", "--min-accuracy=0.9")
        assert (status, "Strict 29 of 30" in said, "1 of the replies were cut" in said) == (0, 1, 1)
        assert run(bad, "--min-accuracy=0.71")[0] == 1
        status, said = run(bad, "--baseline=good.jsonl", "-o", "bad.jsonl")
        assert (status, "Strict 1 9 0.021" in said, "Lost problem 1," in said) == (1, 1, 1)
        status, said = run(bad, "--baseline=good.jsonl", "--limit=5")
        assert (status, "the same problems" in said) == (2, True)
        assert run(bad, "-o", "good.jsonl")[0] == 2
    assert run("bad.jsonl", "--baseline=good.jsonl", "--alpha=0.01")[0] == 0
    assert run("good.jsonl", "--baseline=bad.jsonl")[0] == 0


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ('{"question": "a"}', [], "line 2: A problem is an object with a question and an answer"),
        ('{"question": "a", "answer": null}', [], "line 2: The answer must be text or a number"),
        ('{"question": "a", "answer": "b ####"}', [], "line 2: The answer is empty"),
        ('{"question": 7, "answer": "b"}', [], "line 2: The question must be text"),
        ('{"question": "a", "answer": 1}', ["--num-fewshot=2"], "there are 1 examples"),
        ('{"question": "a", "answer": 1}', ["--min-accuracy=90"], "must be a number in [0, 1]"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, record, flags, message):
    (file := tmp_path / "problems.jsonl").write_text(f"{json.dumps(PROBLEMS[0])}\n{record}\n")
    assert main(["eval", str(file), *flags]) == 2
    assert message in capsys.readouterr().err
