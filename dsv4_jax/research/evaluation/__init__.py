"""Accuracy on questions with short answers, as GSM8K measures it."""

from collections.abc import Sequence
from typing import Any

from dsv4_jax.config.checks import check_integer
from dsv4_jax.research.batches import in_batches
from dsv4_jax.research.evaluation import answers
from dsv4_jax.research.evaluation.problems import Exam, Problems
from dsv4_jax.research.evaluation.results import Evaluation, Marked, Paired
from dsv4_jax.research.sources import Source, as_source, completer_of
from dsv4_jax.research.sources.source import Reply
from dsv4_jax.research.sources.vocabulary import Vocabulary
from dsv4_jax.research.tasks import Problem
from dsv4_jax.text.tokenizer import END_OF_THOUGHT

__all__ = ["Evaluation", "Paired", "evaluate"]

BATCH = 256


def evaluate(
    source: Any,
    problems: Problems = "sums",
    *,
    num_fewshot: int | None = None,
    fewshot: Problems | None = None,
    limit: int | None = None,
    chat: bool = False,
    thinking: bool = False,
    max_tokens: int = 256,
    tokenizer: Any = None,
) -> Evaluation:
    """`problems` is "sums", "recall", a file, or records with a question and an answer."""
    exam = Exam.of(problems, fewshot, num_fewshot, limit, chat=chat, thinking=thinking)
    named = as_source(source)
    return sit(exam, named, Vocabulary.of([named], tokenizer), max_tokens)


def sit(exam: Exam, source: Source, vocabulary: Vocabulary, max_tokens: int) -> Evaluation:
    check_integer("max_tokens", max_tokens, least=1)
    prompts = [exam.prompt(problem, vocabulary) for problem in exam.problems]
    longest_first = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
    with source.open(False, vocabulary) as opened:
        complete = completer_of(opened)

        def send(places: Sequence[int]) -> list[Reply]:
            return complete([prompts[place] for place in places], max_tokens, exam.stop)

        replies = in_batches(send, longest_first, BATCH, exam.wheres, f"Asking {source.name}")
    form = "chat with thinking" if exam.thinking else "chat" if exam.chat else "plain text"
    setup = f"{exam.shots}-shot {form}, greedy, at most {max_tokens} tokens"
    pairs = zip(exam.problems, replies, strict=True)
    return Evaluation(source.name, setup, [mark(*pair, thinking=exam.thinking) for pair in pairs])


def mark(problem: Problem, reply: Reply, *, thinking: bool) -> Marked:
    """A thought is not an answer, even if it never ends."""
    said = reply.text.partition(END_OF_THOUGHT)[2] if thinking else reply.text
    found = answers.strict(said, problem), answers.flexible(said, problem)
    right = (answers.is_right(each, problem) for each in found)
    return Marked._make([problem.question, problem.answer, *reply, *found, *right])
