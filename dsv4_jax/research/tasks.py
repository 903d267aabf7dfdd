"""Generates the tasks that `nano` learns: sums, recall from beyond the window, and a tool call.

The `held_out_*` functions give fixed lists of problems that training never draws.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from dsv4_jax.research import prose

HELD_OUT_ONE_IN, HELD_OUT_REMAINDER = 10, 9  # the tenth that has the README's 47 + 38
WINDOW = 128  # tokens that attention sees without the help of compressed entries

WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}


@dataclass(frozen=True)
class Problem:
    """Holds a question and its correct reply."""

    question: str
    reply: str  # the whole of a correct reply
    answer: str  # the part that is marked


@dataclass(frozen=True)
class ToolProblem:
    """Holds a question that is to be answered by calling `WEATHER_TOOL`."""

    question: str
    city: str


def _is_held_out(name: str) -> bool:
    return zlib.crc32(name.encode()) % HELD_OUT_ONE_IN == HELD_OUT_REMAINDER


def sum_problem(a: int, sign: str, b: int) -> Problem:
    """Works a + b or a - b by columns. Both are below 100, and a difference is not negative."""
    (a_tens, a_ones), (b_tens, b_ones) = divmod(a, 10), divmod(b, 10)
    if sign == "+":
        carry = (a_ones + b_ones) // 10
        ones, answer = f"{a_ones} + {b_ones} = {a_ones + b_ones}", a + b
    else:
        carry = int(a_ones < b_ones)
        a_ones += 10 * carry
        ones, answer = f"{a_ones} - {b_ones} = {a_ones - b_ones}", a - b
    tens = f"{a_tens} {sign} {b_tens} {sign} {carry} = {answer // 10}"
    reply = f"Ones: {ones}. Tens: {tens}.\n#### {answer}"
    return Problem(f"What is {a} {sign} {b}?", reply, str(answer))


def _sums(smallest: int, *, held_out: bool) -> list[Problem]:
    """Returns the training or the held-out sums and differences of numbers from `smallest` to 99.

    A pair of numbers falls on one side of the split, in either order and with either sign.
    """
    return [
        sum_problem(a, sign, b)
        for a in range(smallest, 100)
        for b in range(smallest, 100)
        if _is_held_out(f"{max(a, b)} {min(a, b)}") == held_out
        for sign in ("+-" if a >= b else "+")
    ]


def training_sums() -> list[Problem]:
    return _sums(0, held_out=False)


def held_out_sums() -> list[Problem]:
    """Returns every held-out sum and difference of two-digit numbers, such as 47 + 38, shuffled."""
    problems = _sums(10, held_out=True)
    Random("held-out sums").shuffle(problems)
    return problems


def final_answer(reply: str) -> str | None:
    """Returns the text after the last `####`, or None if there is no such mark."""
    _, mark, answer = reply.rpartition("####")
    return answer.strip() if mark else None


def facts(rng: Random, count: int) -> list[Problem]:
    """Gives `count` different animals a random action each. The reply states the fact."""
    actions = rng.choices(prose.ACTIONS, k=count)
    return [
        Problem(f"What does the {animal} do?", f"The {animal} {action}.", action)
        for animal, action in zip(rng.sample(prose.ANIMALS, count), actions, strict=True)
    ]


def passage(rng: Random, stated: Sequence[Problem], length: int, margin: int) -> str:
    """Writes prose with the facts at random places, none of them within `margin` of the end.

    Lengths are lower bounds, in words and punctuation marks: each is one token to `nano`.
    """
    statements = [fact.reply for fact in stated]
    sentences = statements + prose.sentences(rng, length - margin - prose.length(statements))
    rng.shuffle(sentences)
    return " ".join(sentences + prose.sentences(rng, margin))


def held_out_recalls(count: int, length: int = 2048, keys: int = 8) -> list[Problem]:
    """Returns passages of `length` tokens, each with a question on one of its `keys` facts.

    Every fact lies beyond the window. Passages never recur, so a seed of their own holds them out.
    """
    rng, problems = Random("held-out recalls"), []
    for _ in range(count):
        stated = facts(rng, keys)
        text, fact = passage(rng, stated, length, WINDOW), rng.choice(stated)
        problems.append(Problem(f"{text}\n\n{fact.question}", fact.reply, fact.answer))
    return problems


def tool_problem(rng: Random, city: str) -> ToolProblem:
    return ToolProblem(rng.choice(prose.WEATHER_QUESTIONS).format(city), city)


def invented_city(rng: Random, *, held_out: bool) -> str:
    """Returns a random city name, which a model cannot learn by heart and so must copy."""
    while True:
        if _is_held_out(name := prose.invented_name(rng)) == held_out:
            return name


def held_out_tool_calls(count: int) -> list[ToolProblem]:
    rng = Random("held-out tool calls")
    return [tool_problem(rng, invented_city(rng, held_out=True)) for _ in range(count)]
