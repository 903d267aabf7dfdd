import json
import random

import pytest

from dsv4_jax.text import bounded_json
from dsv4_jax.text.bounded_json import Budget, TooLarge, parse
from dsv4_jax.text.chat.messages import read_messages


def drawn(rng, depth):
    """A value, with how many containers and how many words it has."""
    text = "".join(rng.choices('\\"[{,uf é😀\n', k=rng.randrange(9)))
    if not depth:
        value = rng.choice([text, True, False, None, -7, 2.5e30])
        return value, 0, int(type(value) not in (int, float))
    values, containers, words = zip(*(drawn(rng, rng.randrange(depth)) for _ in range(3)))  # noqa: B905
    if rng.random() < 0.5:
        return list(values), 1 + sum(containers), sum(words)
    keyed = {f"{at}{text}": value for at, value in enumerate(values)}
    return keyed, 1 + sum(containers), 3 + sum(words)


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_values_are_counted_exactly_wherever_the_slices_end(monkeypatch, size):
    monkeypatch.setattr(bounded_json, "SLICE", size)
    rng = random.Random(size)
    for _ in range(100):
        value, containers, words = drawn(rng, 4)
        text, budget = json.dumps(value, ensure_ascii=rng.random() < 0.5), Budget()
        assert parse("It", text, budget) == value
        assert (budget.containers, budget.words) == (containers, words)
        assert budget.values == 2 * containers


@pytest.mark.parametrize(
    ("item", "limit"),
    [("[]", "CONTAINERS"), ('""', "WORDS"), ("null", "WORDS"), ("1", "VALUES")],
)
def test_too_many_values_are_refused_before_any_is_made(monkeypatch, item, limit):
    monkeypatch.delattr(json, "loads")
    limit = getattr(bounded_json, limit)
    with pytest.raises(TooLarge, match=f"more than {limit}"):
        parse("It", f"[{f'{item},' * (limit + 1)}1]")


@pytest.mark.parametrize("text", ["", "[1,]", "NaN", '"\\ud800"', '{"\\udc00": 1}', "9" * 5000])
def test_what_is_not_json_is_refused_by_name(text):
    with pytest.raises(ValueError, match="It is not valid JSON"):
        parse("It", text)


def test_nesting_is_limited():
    assert parse("It", "[" * 100 + "]" * 100)
    for text in ("[" * 101 + "]" * 101, "[" * 100_000):
        with pytest.raises(TooLarge, match="nested"):
            parse("It", text)


def test_the_arguments_of_all_past_calls_share_one_limit(monkeypatch):
    monkeypatch.setattr(bounded_json, "CONTAINERS", 5)
    call = {"function": {"name": "f", "arguments": '{"a": [[]]}'}}
    message = {"role": "assistant", "tool_calls": [call]}
    assert read_messages([message])[0].calls[0].arguments == {"a": [[]]}
    with pytest.raises(ValueError, match="arguments has more than 5 arrays"):
        read_messages([message] * 2)
