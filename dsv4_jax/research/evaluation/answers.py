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
    """What follows the first mark. Where the reference has no mark, the reply may do without."""
    _, mark, rest = _plain(reply).partition(MARK)
    if not mark:
        return None if MARK in problem.reply else reply.strip() or None
    line = rest.strip().partition("\n")[0]
    if _value(problem.answer) is None:
        return line or None
    return number[0] if (number := _NUMBER.match(line)) else None


def flexible(reply: str, problem: Problem) -> str | None:
    """The last number. If the answer is in words, as many of the last words."""
    if _value(problem.answer) is not None:
        return next(reversed(_NUMBER.findall(_plain(reply))), None)
    return " ".join(reply.split()[-len(problem.answer.split()) :]) or None


def is_right(found: str | None, problem: Problem) -> bool:
    return found is not None and _key(found) in (_key(problem.answer), _key(problem.reply))


def _key(answer: str) -> Decimal | list[str]:
    """Numbers are equal by value. Words are, whatever their case and the marks round them."""
    value = _value(answer)
    return (
        [word.strip(".,;:!?\"'*") for word in answer.casefold().split()] if value is None else value
    )


def _value(answer: str) -> Decimal | None:
    number = _NUMBER.fullmatch(_plain(answer).strip().removesuffix("."))
    return Decimal(re.sub("[$,]", "", number[0])) if number else None


def _plain(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-")
