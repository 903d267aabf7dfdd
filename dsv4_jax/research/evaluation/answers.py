"""Finds the answer in a reply, in the two ways in which GSM8K is usually marked."""

import re
from decimal import Decimal

from dsv4_jax.research.tasks import Problem

MARK = "####"
# A minus is a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def strict(reply: str, problem: Problem) -> str | None:
    """Returns the answer after the first `####`.

    If neither the reply nor the reference has that mark, the whole reply is the answer.
    """
    _, mark, rest = _plain(reply).partition(MARK)
    if not mark:
        return None if MARK in problem.reply else reply.strip() or None
    line = rest.strip().partition("\n")[0]
    if _value(problem.answer) is None:
        return line or None
    return number[0] if (number := _NUMBER.match(line)) else None


def flexible(reply: str, problem: Problem) -> str | None:
    """Returns the reply's last number or, if the answer is in words, as many of its last words."""
    if _value(problem.answer) is not None:
        return next(reversed(_NUMBER.findall(_plain(reply))), None)
    return " ".join(reply.split()[-len(problem.answer.split()) :]) or None


def is_right(found: str | None, problem: Problem) -> bool:
    return found is not None and _key(found) in (_key(problem.answer), _key(problem.reply))


def _key(answer: str) -> Decimal | list[str]:
    """Normalises an answer to a number's value, or to words without case and punctuation."""
    if (value := _value(answer)) is not None:
        return value
    return [word.strip(".,;:!?\"'*") for word in answer.casefold().split()]


def _value(answer: str) -> Decimal | None:
    number = _NUMBER.fullmatch(_plain(answer).strip().removesuffix("."))
    return Decimal(re.sub("[$,]", "", number[0])) if number else None


def _plain(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-")
