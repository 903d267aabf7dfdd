"""Qwen's thoughts and JSON calls, and templates whose replies have no markup, with no model."""

import json
import random
from itertools import pairwise

import jsonschema
import pytest

from dsv4_jax import SamplingParams, StructuredOutputsParams
from dsv4_jax.families.registry import guess_format
from dsv4_jax.text.chat import Thinking
from dsv4_jax.text.chat.messages import read_conversation, read_response_format
from dsv4_jax.text.formats import FROM_TEMPLATE
from tests.text.guided import GLM, accepts, parsed, wander
from tests.text.made import QWEN_TEMPLATE, like_llama_2, like_qwen
from tests.text.test_tool_grammar import ARGUMENTS, BARE, STRICT

HI = {"role": "user", "content": "Hi"}
TYPES = {"s": "string", "n": "integer", "l": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": it} for key, it in TYPES.items()}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
TRICKY = 'a"\\\n}, </tool_call> <tool_call></think> é🫠'


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    encoder = FROM_TEMPLATE.encoder(like_qwen(tmp_path_factory.mktemp("qwen")))

    def prepare(tools=(TOOL,), choice=None, messages=(HI,), **fields):
        return encoder.prepare(read_conversation(messages, tools, choice, **fields))

    return prepare


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def made(**arguments):
    return "f", json.dumps(arguments, ensure_ascii=False)


ONE = call('{"n": 1}')
REPLIES = [
    ("<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", ("Hm.\n\nSo.", "Yes.\n", [])),
    ("<think>\n\n</think>\n\n  Yes.", ("", "  Yes.", [])),
    ("\nNo <think>here</think>", ("", "\nNo <think>here</think>", [])),
    (
        f"<think>Hm.</think>So.\n{ONE}\n{call('{}', 'g')}\n",
        ("Hm.", "So.", [made(n=1), ("g", "{}")]),
    ),
    (f"<think>\nTry {ONE}?\n</think>\n\nNo.", (f"Try {ONE}?", "No.", [])),
    (f"<think>\nTry.\n{ONE}", ("Try.", "", [made(n=1)])),
    (
        call(json.dumps({"s": TRICKY, "l": [TRICKY]}, ensure_ascii=False)),
        [made(s=TRICKY, l=[TRICKY])],
    ),
    (call(json.dumps({"s": TRICKY})), [made(s=TRICKY)]),
    (call(r'{"s": "\d\ud800\u12' + '\n"}'), [made(s="\\d\\ud800\\u12\n")]),
    # The schema decides each type, but null stays null.
    (
        call('{"s": 12, "n": "5", "l": "x", "z": {"a": [1, {}]}}'),
        [made(s="12", n=5, l=["x"], z={"a": [1, {}]})],
    ),
    (call('{"s": null}'), [made(s=None)]),
    # Other orders and spellings, and what is left out.
    ('<tool_call>{"arguments": {"n": "1", "s": "é"}, "name": "f"}</tool_call>', [made(n=1, s="é")]),
    ("<tool_call>{'name': 'f', 'arguments': {'l': [True]}}</tool_call>", [made(l=[True])]),
    ('<tool_call>{"name":"f","parameters":{"n":1,}}</tool_call>', [made(n=1)]),
    (call(json.dumps('{"n": 1}')), [made(n=1)]),
    (call('{"arguments": {"n": 1}}'), [made(n=1)]),
    ('<tool_call>{"name": "f"}</tool_call>', [made()]),
    (call('{"s": "a" "n": 1'), [made(s="a", n=1)]),
    (ONE.removesuffix("</tool_call>") * 2, [made(n=1)] * 2),
    ('<tool_call>{"name": "f", "arguments": {"s": "a', [made(s="a")]),
    (f"{ONE} So.", ("", " So.", [made(n=1)])),
    ("<tool_call>what?</tool_call>", ("", "<tool_call>what?", [])),
    (call("5"), ("", call("5").removesuffix("</tool_call>"), [])),
]


@pytest.mark.parametrize(("said", "expected"), REPLIES)
def test_a_reply_parses_the_same_whole_and_in_any_pieces(qwen, said, expected):
    prompt, rng = qwen(), random.Random(0)
    expected = expected if isinstance(expected, tuple) else ("", "", expected)
    assert parsed(prompt, [said]) == parsed(prompt, list(said)) == expected
    for _ in range(10):
        cuts = [0, *sorted(rng.sample(range(len(said)), 4)), len(said)]
        assert parsed(prompt, [said[a:b] for a, b in pairwise(cuts)]) == expected


def test_however_a_reply_is_damaged_its_calls_are_objects_and_its_pieces_do_not_matter(qwen):
    prompt, rng = qwen(), random.Random(0)
    for _ in range(1500):
        letters = list(rng.choice(REPLIES)[0])
        for _ in range(rng.randrange(4)):
            letters[rng.randrange(len(letters))] = rng.choice(["", *'"\\{}[],:\n', "</tool_call>"])
        said, reason = "".join(letters), rng.choice(["stop", "length"])
        whole = parsed(prompt, [said], reason)
        assert whole == parsed(prompt, list(said), reason), said
        for _, arguments in whole[2] if reason == "stop" else ():
            assert isinstance(json.loads(arguments), dict), said


def test_a_string_is_streamed_and_a_call_that_is_cut_short_stays_open(qwen):
    prompt, head = qwen(), '<tool_call>\n{"name": "f", "arguments": {'
    deltas = prompt.parser().push(head + '"s": "Os')
    assert "".join(delta.text for delta in deltas) == 'f{"s": "Os'
    assert parsed(prompt, [head + '"l": [1, 2'], "length")[2] == [("f", '{"l": [1, 2')]
    assert parsed(prompt, [head[:20]], "length") == ("", head[:20], [])


@pytest.mark.parametrize("parallel", [True, False])
def test_any_way_through_the_grammar_of_strict_tools_gives_valid_calls(qwen, parallel):
    prompt, counts = qwen([STRICT, BARE], "required", parallel_calls=parallel), set()
    for seed in range(12):
        _, content, calls = parsed(prompt, [wander(prompt.structure, seed, '"]}\n', GLM)])
        assert not content.strip()
        counts.add(len(calls))
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), {"f": ARGUMENTS, "g": {"const": {}}}[name])
    assert 0 not in counts
    assert (counts == {1}) != parallel


THOUGHT = "<think>\nHm.\n</think>"
INTEGER = read_response_format(
    {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
)


@pytest.mark.parametrize(
    ("fields", "allowed", "refused"),
    [
        ({"choice": "required"}, [f"{THOUGHT}\n\n{ONE}\n{ONE}", ONE], [f"{THOUGHT}No.", "<think>"]),
        (
            {"choice": "required", "thinking": Thinking(False)},
            [ONE],
            [THOUGHT + ONE, call("{}", "g")],
        ),
        ({"parallel_calls": False}, ["1 < 2", f"{THOUGHT}\n\nSo.\n{ONE}"], [f"{ONE}\n{ONE}"]),
        ({"answer": INTEGER}, [f"{THOUGHT}\n\n5", "5", ONE], ["Hm", THOUGHT * 2 + "5"]),
        ({"answer": INTEGER, "tools": None}, [f"{THOUGHT}5", "5"], [ONE, f"5{THOUGHT}"]),
    ],
)
def test_a_constraint_lets_the_reply_open_a_thought_first(qwen, fields, allowed, refused):
    prompt = qwen(**fields)
    structure = prompt.constrain(SamplingParams()).structured_outputs
    verdicts = {text: accepts(structure, text, GLM, prompt.tokens) for text in allowed + refused}
    assert verdicts == dict.fromkeys(allowed, True) | dict.fromkeys(refused, False)


@pytest.mark.parametrize("after_reasoning", [True, False])
def test_so_does_a_constraint_of_the_caller_s_own(qwen, after_reasoning):
    given = StructuredOutputsParams(choice=["a"], after_reasoning=after_reasoning)
    structure = qwen(None).constrain(SamplingParams(structured_outputs=given)).structured_outputs
    assert accepts(structure, f"{THOUGHT}a", GLM) == after_reasoning
    assert not accepts(given, f"{THOUGHT}a", GLM)


@pytest.mark.parametrize(
    ("begun", "ending", "expected"),
    [
        ({"content": "a "}, "<think>\n\n</think>\n\na ", ("", "\nb", [])),
        ({"reasoning_content": "r"}, "<think>\nr", ("\nb", "", [])),
    ],
)
def test_a_message_is_continued_where_the_template_writes_it(qwen, begun, ending, expected):
    prompt = qwen(None, messages=[HI, {"role": "assistant", "prefix": True, **begun}])
    assert prompt.text.endswith(f"<|assistant|>{ending}")
    assert parsed(prompt, ["\nb"]) == expected


def test_a_past_thought_that_was_cut_short_is_not_taken_to_be_open(qwen):
    prompt = qwen(None, messages=[HI, {"role": "assistant", "content": "<think>\nHm"}, HI])
    assert parsed(prompt, ["Yes."]) == ("", "Yes.", [])


def test_tags_that_are_special_tokens_are_not_skipped(tmp_path, qwen):
    special = {GLM.token_id("<tool_call>"): {"content": "<tool_call>", "special": True}}
    encoder = FROM_TEMPLATE.encoder(like_qwen(tmp_path, added_tokens_decoder=special))
    prompt = encoder.prepare(read_conversation([HI], [TOOL]))
    assert not prompt.constrain(SamplingParams()).skip_special_tokens
    assert qwen().constrain(SamplingParams()).skip_special_tokens


def test_a_template_with_no_known_markup_gives_plain_content_and_refuses_tools(tmp_path):
    tokenizer, said = like_llama_2(tmp_path), f"{THOUGHT}{ONE}"
    prepare = guess_format(tokenizer).encoder(tokenizer).prepare
    assert parsed(prepare(read_conversation([HI], [TOOL], "none")), [said]) == ("", said, [])
    with pytest.raises(ValueError, match="tools: this model's chat template"):
        prepare(read_conversation([HI], [TOOL]))
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    with pytest.raises(ValueError, match="cannot show tool_calls"):
        prepare(read_conversation([HI, called, HI]))


def test_the_markup_is_known_by_how_the_template_writes_a_call(tmp_path):
    as_xml = QWEN_TEMPLATE.replace("call.function | tojson", '"<function=" + call.function.name')
    with pytest.raises(ValueError, match="cannot be parsed"):
        FROM_TEMPLATE.encoder(like_qwen(tmp_path, as_xml)).encode([HI], [TOOL])
    prompt = FROM_TEMPLATE.encoder(GLM).prepare(read_conversation([HI], [TOOL]))
    said = "</think><tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>"
    assert parsed(prompt, [said])[2] == [made(n=1)]
