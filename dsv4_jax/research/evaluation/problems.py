"""Reads problems from a file or from records: each is a question and its right answer."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from dsv4_jax.config.checks import error_context
from dsv4_jax.config.saving import File
from dsv4_jax.research.evaluation.answers import MARK
from dsv4_jax.research.records import keys
from dsv4_jax.research.records.chats import Chat, text_of
from dsv4_jax.research.records.examples import as_example, fields_of
from dsv4_jax.research.records.files import records_of
from dsv4_jax.research.tasks import Problem

Problems = File | Iterable[Problem | Mapping[str, Any]]  # or the name of a task

LONGEST_RESULT = 100  # characters. A longer text is taken to be a worked solution
# A request may set these, but every problem is decoded greedily, to one limit.
DECODING_KEYS = "temperature", "max_tokens", "max_completion_tokens", "stop", "logit_bias"


class ProblemRecord(NamedTuple):
    """Holds a problem as its record poses it."""

    where: str
    problem: Problem
    verbatim: Problem  # with the spaces round its texts, which lm-eval keeps
    chat: Chat | None = None  # if it is more than one message from the user


def read_problems(file_or_records: Problems) -> list[ProblemRecord]:
    problems = []
    for where, value in records_of(file_or_records, "problem"):
        with error_context(where):
            is_read = isinstance(value, Problem)
            problems.append(ProblemRecord(where, value, value) if is_read else _posed(where, value))
    return problems


def _posed(where: str, value: Any) -> ProblemRecord:
    """Reads one record. As in GSM8K, its answer may be a working that ends in `#### result`."""
    fields = fields_of(value)
    if key := next((key for key in DECODING_KEYS if fields.get(key)), None):
        raise ValueError(f"{key} cannot be set for one problem. Remove it.")
    if isinstance(value, Mapping) and value.get("answer", "") is None:
        fields["answer"] = None  # reports the null, or another key might be taken for the answer
    renamed = _as_prompt_and_completion(fields)
    asks = any(key in renamed for key in keys.PROMPT_KEYS)
    prompt, reply = as_example(renamed) if asks else (None, None)
    if not isinstance(prompt, str | Chat) or not isinstance(reply, str):
        found = [*value] if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise ValueError(f"A problem is an object with a question and an answer; this is {found}.")
    question, chat = (prompt, None) if isinstance(prompt, str) else _question(prompt)
    if not question.strip():
        raise ValueError("The question is empty.")
    if question.strip().casefold() in ("total", "grand total"):
        raise ValueError("This is a table's row of totals, and no problem. Remove it.")
    if not (result := reply.rpartition(MARK)[2].strip()):
        raise ValueError("The answer is empty.")
    is_working = len(result) > LONGEST_RESULT or "\n" in result or "\\boxed" in result
    if is_working and "answer" not in fields:
        raise ValueError(f"This working does not end in '{MARK} result'. Add that, or an answer.")
    problem = Problem(question.strip(), reply.strip(), result)
    return ProblemRecord(where, problem, Problem(question, reply, result), chat)


def _as_prompt_and_completion(fields: dict[str, Any]) -> dict[str, Any]:
    """Renames the question and the answer to the keys that any example has."""
    renamed = dict(fields)
    for key in (key for key in keys.QUESTION_KEYS if key in fields):
        if other := next((x for x in keys.PROMPT_KEYS if renamed.get(x)), None):
            raise ValueError(f"This record has both {key} and {other}. Keep one.")
        if not isinstance(question := renamed.pop(key), str):
            raise ValueError(f"The {key} must be text, not {question!r}.")
        renamed["prompt"] = question
    answers = [key for key in (*keys.ANSWER_KEYS, *keys.REPLY_KEYS) if key in fields]
    if not answers:
        return renamed
    answer = fields[answers[0]]
    if isinstance(answer, int | float) and not isinstance(answer, bool) and answer == answer:
        answer = f"{Decimal(str(answer)):f}"
    if answers[0] in keys.ANSWER_KEYS and not isinstance(answer, str):
        raise ValueError(f"The {answers[0]} must be text or a number, not {answer!r}.")
    others = {key: value for key, value in renamed.items() if key not in (*answers, "reasoning")}
    return others | {"completion": answer}


def _question(chat: Chat) -> tuple[str, Chat | None]:
    """Returns the last message's text, and the chat if it holds more than that message."""
    *earlier, last = chat.messages or [{}]
    if last.get("role") != "user":
        raise ValueError("A problem's conversation must end with the user's question.")
    return text_of(last), chat if earlier or chat.tools or chat.options else None
