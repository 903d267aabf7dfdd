"""Seeded random conversations, in the form of Chat Completions."""

import json
import random

WORDS = (
    "rain",
    "Tromsø",
    "🙂",
    "1 < 2",
    '"q"',
    "a\\b",
    "\n",
    "\n\n",
    " ",
    "{x}",
    "天气",
    "</b>",
    "7",
)
SCHEMAS = (
    {},
    {"type": "object", "properties": {"city": {"type": "string", "description": "é"}}},
    {
        "oneOf": [
            {"properties": {"id": {"type": "string"}}},
            {"properties": {"n": {"minimum": 1e-7}}},
        ]
    },
)


def words(rng, least=0):
    return "".join(rng.choices(WORDS, k=rng.randint(least, 4)))


def value(rng):
    return rng.choice([words(rng), 3, 1e22, 0.5, True, None, [words(rng), 1], {"k": words(rng)}])


def random_tools(rng):
    tools = []
    for name in rng.sample(["weather", "fs.read", "a-b_c"], rng.randint(0, 3)):
        more = {"description": words(rng), "parameters": rng.choice(SCHEMAS)}
        function = {"name": name} | {key: it for key, it in more.items() if rng.random() < 0.7}
        tools.append({"type": "function", "function": function})
    return tools


def random_messages(rng, *, ragged):
    """With `ragged`, results may be out of order or missing, and arguments cut off."""
    messages = [{"role": "system", "content": words(rng)} for _ in range(rng.choice([0, 1, 1, 2]))]
    for exchange in range(rng.randint(1, 4)):
        if exchange and rng.random() < 0.3:
            messages.append({"role": "system", "content": words(rng)})
        messages += [{"role": "user", "content": words(rng)} for _ in range(rng.choice([1, 1, 2]))]
        for _ in range(rng.choice([0, 0, 1, 2])):
            messages += _calls_and_results(rng, len(messages), ragged)
        said = {"content": words(rng), "reasoning_content": words(rng, 1), "tool_calls": []}
        messages.append({"role": "assistant", **said})
    return messages[:-1]


def _calls_and_results(rng, start, ragged):
    calls = []
    for index in range(rng.randint(1, 3)):
        arguments = json.dumps({key: value(rng) for key in rng.sample("abc", rng.randint(0, 3))})
        cut = arguments[:-1] if ragged and rng.random() < 0.1 else arguments
        function = {"name": "weather", "arguments": cut}
        calls.append({"id": f"{start}-{index}", "type": "function", "function": function})
    answered = rng.sample(calls, rng.randint(1, len(calls))) if ragged else calls
    said = {"content": rng.choice([None, words(rng)]), "reasoning_content": words(rng)}
    results = [{"role": "tool", "tool_call_id": it["id"], "content": words(rng)} for it in answered]
    return [{"role": "assistant", "tool_calls": calls, **said}, *results]


def random_chat(seed, efforts=(None,), *, ragged=True):
    """Returns messages, tools and `chat_template_kwargs`."""
    rng = random.Random(seed)
    thinking = rng.random() < 0.6
    options = {"thinking": thinking, "reasoning_effort": rng.choice(efforts) if thinking else None}
    return random_messages(rng, ragged=ragged), random_tools(rng), options
