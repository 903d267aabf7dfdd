import json
import re
import subprocess
import sys
import threading
import time

import jsonschema
import pytest

from dsv4_jax import SamplingParams
from dsv4_jax import StructuredOutputsParams as Structure
from dsv4_jax.text import grammar
from dsv4_jax.text.workers import Workers
from tests.text.guided import NANO, accepts, guide_for, wander
from tests.text.released import released_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "ages": {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 99}},
    },
    "required": ["name", "ages"],
    "additionalProperties": False,
}
CHOICES = ["yes", "yes!", 'a "b"\\\n', "🙂\x7f", "</think>", ""]


@pytest.mark.parametrize(
    ("structure", "check"),
    [
        (
            Structure(json=SCHEMA),
            lambda text: jsonschema.Draft7Validator(SCHEMA).is_valid(json.loads(text)),
        ),
        (Structure(json_object=True), lambda text: isinstance(json.loads(text), dict)),
        (
            Structure(regex=r"[a-c]{2}/[0-9]+é"),
            lambda text: re.fullmatch(r"[a-c]{2}/[0-9]+é", text),
        ),
        (
            Structure(grammar='start: "(" start? ")"'),
            lambda text: text.count("(") == text.count(")") > 0,
        ),
        (Structure(grammar='root ::= "a" [0-9]'), lambda text: re.fullmatch("a[0-9]", text)),
    ],
    ids=["schema", "object", "regex", "Lark", "GBNF"],
)
def test_every_way_through_a_grammar_obeys_it(structure, check):
    texts = {wander(structure, seed) for seed in range(20)}
    assert len(texts) > 1
    assert all(map(check, texts)), texts


def test_every_choice_can_be_reached_and_nothing_else():
    structure = Structure(choice=CHOICES)
    assert all(accepts(structure, text) for text in CHOICES if text != "</think>")
    assert wander(Structure(choice=["</think>"]), 0) == "</think>"  # as text, and not as the token
    assert not any(accepts(structure, text) for text in ("ye", "yes!!", "</think>"))


def test_json_has_a_space_after_a_separator_at_most():
    structure, tokenizer = Structure(json=json.dumps(SCHEMA)), released_tokenizer()
    assert accepts(structure, '{"name": "Åse", "ages": [3, 4]}', tokenizer)
    assert accepts(structure, '{"name":"Åse","ages":[3,4]}', tokenizer)
    assert not accepts(structure, '{"name":  "Åse", "ages": []}', tokenizer)


def test_a_thought_that_the_prompt_leaves_open_is_free_but_cannot_end_the_reply():
    thinking, done = NANO.encode("</think>a<think>"), NANO.encode("<think>a</think>")
    structure = Structure(choice=["yes"])
    assert accepts(structure, "Hm.</think>yes", prompt=thinking)
    assert not accepts(structure, "yes", prompt=thinking)
    assert not accepts(structure, "Hm.</think>no", prompt=thinking)
    assert accepts(structure, "yes", prompt=done)
    assert accepts(Structure(choice=["yes"], after_reasoning=False), "yes", prompt=thinking)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "at least one"),
        ({"choice": "ab"}, "choice cannot be"),
        ({"json": "{"}, "json cannot be used"),
        ({"json": {"a": {1}}}, "json cannot be used"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "other.json"}}, "json cannot be used"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "\ud800"}, "regex cannot be used"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "grammar cannot be used"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        guide_for(Structure(**fields))


@pytest.mark.parametrize(
    "rival", [{"min_tokens": 1}, {"ignore_eos": True}, {"allowed_token_ids": [5]}]
)
def test_an_option_that_could_leave_no_token_is_refused_beside_a_grammar(rival):
    with pytest.raises(ValueError, match=next(iter(rival))):
        SamplingParams(structured_outputs=Structure(regex="a"), **rival)


def test_a_grammar_in_use_is_not_compiled_again_and_its_guides_go_their_own_ways():
    first, second = (guide_for(Structure(choice=["ab", "cd"])) for _ in range(2))
    assert first.grammar is second.grammar
    assert not first.advance(*NANO.encode("a"))
    assert not second.advance(*NANO.encode("c"))


def test_a_grammar_that_needs_too_much_memory_is_refused(monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_BYTES", 64 << 20)
    guide_for(Structure(regex="((a{10}){10}){10}"))
    with pytest.raises(ValueError, match="too complex to compile in 5 s and 64 MiB"):
        guide_for(Structure(regex="|".join(rf"\w\p{{L}}{i}" for i in range(20_000))))


COSTLY = Structure(json={"properties": {f"key{i}": {"type": "string"} for i in range(12_000)}})


@pytest.mark.slow
def test_a_grammar_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 1)
    with pytest.raises(ValueError, match="too complex to compile in 1 s"):
        guide_for(COSTLY)


def test_a_grammar_that_nobody_waits_for_is_killed(monkeypatch):
    started, cancelled, killed = (threading.Event() for _ in range(3))

    class Watched(subprocess.Popen):
        def __enter__(self):
            started.set()
            assert cancelled.wait(60)
            return self

        def kill(self):
            if self.poll() is None:
                killed.set()
            super().kill()

    monkeypatch.setattr(subprocess, "Popen", Watched)
    grammar._cached_trial.cache_clear()
    task = Workers("test", 1, spare=0).submit(lambda: guide_for(COSTLY))
    assert started.wait(60)
    task.cancel()
    cancelled.set()
    assert killed.wait(60)


def test_a_long_grammar_is_not_kept_after_its_requests(monkeypatch):
    monkeypatch.setattr(grammar, "REMEMBERED_CHARACTERS", 10)
    grammar._cached_trial.cache_clear()
    guide_for(Structure(regex="short"))
    guide_for(Structure(regex="rather longer"))
    assert grammar._cached_trial.cache_info().currsize == 1


def test_other_threads_run_while_a_token_is_consumed():
    start = guide_for(Structure(grammar="start: e\ne: e e | /[a-z ]/")).grammar
    matcher, tokens = start.matcher.deep_copy(), start.tokenizer.encode(" the" * 40, False)
    turns, done, interval = [], threading.Event(), sys.getswitchinterval()

    def take_turns():
        while not done.is_set():
            turns.append(time.sleep(0))

    sys.setswitchinterval(1000)  # now a thread runs only when another lets go
    try:
        threading.Thread(target=take_turns).start()
        before = len(turns)
        for token in tokens:
            grammar._consumer.consume(matcher, token, start.vocabulary)
        assert len(turns) > before
    finally:
        done.set()
        sys.setswitchinterval(interval)
    assert not matcher.is_error()
