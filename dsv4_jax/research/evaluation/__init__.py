"""Measures accuracy on questions with short answers, as GSM8K does."""

from collections.abc import Sequence
from typing import Any

from dsv4_jax.config.checks import check_integer
from dsv4_jax.research.batches import in_batches
from dsv4_jax.research.evaluation import answers
from dsv4_jax.research.evaluation import lm_eval as harness
from dsv4_jax.research.evaluation.exam import Exam
from dsv4_jax.research.evaluation.problems import Problems
from dsv4_jax.research.evaluation.results import Evaluation, Marked
from dsv4_jax.research.sources.names import as_source
from dsv4_jax.research.sources.source import Reply, Source, completer_of
from dsv4_jax.research.sources.vocabulary import Vocabulary
from dsv4_jax.research.tasks import Problem
from dsv4_jax.text.tokenizer import END_OF_THOUGHT

BATCH = 256
MAX_TOKENS, MAX_THINKING_TOKENS = 256, 16_384


def evaluate(
    source: Any,
    problems: Problems = "sums",
    *,
    num_fewshot: int | None = None,
    fewshot: Problems | None = None,
    limit: int | None = None,
    chat: bool = False,
    thinking: bool = False,
    lm_eval: bool = False,
    max_tokens: int | None = None,
    tokenizer: Any = None,
) -> Evaluation:
    """Asks and marks `problems`: "sums", "recall", a file, or records of questions and answers."""
    form = {"chat": chat, "thinking": thinking, "lm_eval": lm_eval}
    exam = Exam.of(problems, fewshot, num_fewshot, limit, **form)
    resolved = as_source(source)
    return ask(exam, resolved, Vocabulary.of([resolved], tokenizer), max_tokens)


def ask(exam: Exam, source: Source, vocabulary: Vocabulary, max_tokens: int | None) -> Evaluation:
    """Asks `source` the exam's problems, and marks its replies."""
    if max_tokens is None:
        max_tokens = MAX_THINKING_TOKENS if exam.thinking else MAX_TOKENS
    check_integer("max_tokens", max_tokens, least=1)
    prompts, wheres = exam.prompts(vocabulary), [each.where for each in exam.posed]
    longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    with source.open(False, vocabulary.local) as opened:
        complete = completer_of(opened)

        def send(indices: Sequence[int]) -> list[Reply]:
            return complete([prompts[index] for index in indices], max_tokens, exam.stop)

        replies = in_batches(send, longest_first, BATCH, wheres, f"Asking {source.name}")
    form = "chat with thinking" if exam.thinking else "chat" if exam.chat else "plain text"
    setup = f"{len(exam.examples[0])}-shot {form}, greedy, at most {max_tokens} tokens"
    pairs = zip(exam.problems, replies, strict=True)
    marked = [mark(*pair, thinking=exam.thinking, lm_eval=exam.lm_eval) for pair in pairs]
    return Evaluation(source.name, setup, marked, exam.lm_eval)


def mark(problem: Problem, reply: Reply, *, thinking: bool, lm_eval: bool = False) -> Marked:
    """Finds and marks the answers in a reply. Reasoning is not an answer, even if it never ends."""
    text = reply.text.partition(END_OF_THOUGHT)[2] if thinking else reply.text
    if lm_eval:
        found, is_right = harness.found_answers(text), harness.is_right
    else:
        found = answers.strict(text, problem), answers.flexible(text, problem)
        is_right = answers.is_right
    right = (is_right(answer, problem) for answer in found)
    return Marked._make([problem.question, problem.answer, *reply, *found, *right])
