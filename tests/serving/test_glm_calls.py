"""Parsing and constraining GLM's tool calls, with no model."""

import json

import jsonschema
import pytest
from deepseek_recipe import ChatCompletionResponse

from dsv4_jax import CompletionOutput, RequestOutput
from dsv4_jax.text.chat import Thinking
from serving.chat import Chats, Demands, chat_reply
from tests.serving.callers import SUM
from tests.serving.test_chat import ARGUMENTS
from tests.text.guided import GLM, accepts, wander

TEXT, NULL = {"type": "string"}, {"type": "null"}


def turn_with(schema, thinks=False, demands=None, strict=False, **fields):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
    chats = Chats(GLM, Thinking(), lambda text: None, "glm_moe_dsa")
    return chats.read_messages(SUM, Thinking(thinks), demands or Demands(), tools=[tool], **fields)


def of_one(schema):
    definitions = {"text": TEXT, "loop": {"$ref": "#/$defs/loop"}}
    return {"type": "object", "properties": {"a": schema}, "$defs": definitions}


def call(value, key="a", name="f"):
    return f"<tool_call>{name}<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"


def parsed(turn, pieces, reason="stop"):
    """The thought, the text, and each call's name and arguments."""
    news, reply = RequestOutput("id", None, [0], None, [], True), chat_reply(turn, "id", "glm")
    response = ChatCompletionResponse("id", "glm", 0, 0, 0)
    for count, piece in enumerate(pieces, start=1):
        ending = reason if count == len(pieces) else None
        for chunk in reply.push(news, CompletionOutput(0, piece, [5], None, None, ending, None)):
            response.accumulate(chunk)
    message = json.loads(response.to_json())["choices"][0]["message"]
    calls = [tuple(each["function"].values()) for each in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"], calls


TRICKY = ' <b>"\\\n</arg <tool_call></think></｜DSML｜parameter> '
SPACED = "<tool_call> f\n<arg_key>b </arg_key>\n<arg_value> 1 </arg_value>\n</tool_call>"
ONE = [("f", '{"a": "1"}')]


@pytest.mark.parametrize(
    ("said", "reason", "expected"),
    [
        (f"1 < 2</think>So <t{call(1)} more", "stop", ("1 < 2", "So <t", ONE)),
        (
            f"</think>{call(TRICKY)}",
            "stop",
            ("", "", [("f", json.dumps({"a": TRICKY}, ensure_ascii=False))]),
        ),
        (
            f"</think>{SPACED}\n<tool_call>g</tool_call>",
            "stop",
            ("", "", [("f", '{"b": 1}'), ("g", "{}")]),
        ),
        ("</think><｜DSML｜tool_calls>\n<tool", "stop", ("", "<｜DSML｜tool_calls>\n<tool", [])),
        (f"Try {call(1)}?</think>No.", "stop", (f"Try {call(1)}?", "No.", [])),
        (f"Try {call(1)}", "length", (f"Try {call(1)}", "", [])),
        (f"Try.{call(1)}", "stop", ("Try.", "", ONE)),
        (
            f"</think><tool_call>g<arg_key>b</arg_key></tool_call>{call(1)}",
            "stop",
            ("", "", [("g", "{}"), *ONE]),
        ),
        ("</think>So <tool_call>f", "length", ("", "So <tool_call>f", [])),
        (f"</think>{call('abc')[:-25]}", "length", ("", "", [("f", '{"a": "ab')])),
    ],
)
def test_a_reply_parses_the_same_wherever_it_is_cut(said, reason, expected):
    turn = turn_with(of_one(TEXT), thinks=True)
    for pieces in [list(said), *([said[:at], said[at:]] for at in range(len(said)))]:
        assert parsed(turn, pieces, reason) == expected, pieces


def test_a_string_argument_is_sent_before_it_ends():
    reply = chat_reply(turn_with(of_one(TEXT)), "id", "glm")
    choice = CompletionOutput(0, call("so far")[:-24], [5], None, None, None, None)
    chunks = reply.push(RequestOutput("id", None, [0], None, [], False), choice)
    assert "so far" in chunks[-1].to_json()


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "12", "12"),
        (TEXT, '"quoted"', '"quoted"'),
        (TEXT, "", ""),
        ({"$ref": "#/$defs/text", "description": "d"}, "true", "true"),
        ({"allOf": [TEXT]}, "[1]", "[1]"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [TEXT, NULL]}, "12", "12"),
        ({"oneOf": [TEXT, {"type": "number"}]}, "12", 12),
        ({"type": "integer"}, "12345678901234567890123", 12345678901234567890123),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '["é", {"b": null}]', ["é", {"b": None}]),
        ({"type": "object"}, "{broken", "{broken"),
        ({}, "1.5", 1.5),
        ({}, "word", "word"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
    ],
)
def test_an_argument_s_type_follows_the_schema(schema, written, value):
    ((_, arguments),) = parsed(turn_with(of_one(schema)), [call(written)])[2]
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


def test_any_key_gives_valid_json():
    ((_, arguments),) = parsed(turn_with(of_one(TEXT)), [call(1, key='é"\\\t\\"x')])[2]
    assert json.loads(arguments) == {'é"\\\t\\"x': 1}


MORE = {
    "maybe": {"anyOf": [TEXT, NULL]},
    "short": {"anyOf": [TEXT, {"type": "boolean"}], "maxLength": 1},
    "mixed": {"enum": ["1", 2]},
    "same": {"const": "true"},
}


@pytest.mark.parametrize("one_call", [False, True])
def test_any_way_through_the_grammar_of_a_strict_tool_gives_valid_calls(one_call):
    schema = ARGUMENTS | {"properties": ARGUMENTS["properties"] | MORE}
    turn = turn_with(schema, demands=Demands(one_call), strict=True, tool_choice="required")
    counts, keys = set(), set()
    for seed in range(24):
        calls = parsed(turn, [wander(turn.structure, seed, tokenizer=GLM)])[2]
        counts.add(len(calls))
        for _, arguments in calls:
            jsonschema.validate(made := json.loads(arguments), schema)
            keys |= set(made)
    assert (counts == {1}) == one_call
    assert keys == set(schema["properties"])


def test_a_grammar_allows_what_glm_would_write_and_no_tag_that_is_spelt_out():
    schema = of_one({"type": ["string", "null"]})
    structure = turn_with(schema, demands=Demands(one_call=True), strict=True).structure
    for text, allowed in [
        ("1 < 2", True),
        (f"So.{call('Tromsø')}", True),
        (call(""), True),
        (call(1) * 2, False),
        (call(1, name="g"), False),
        (call(1, key="b"), False),
    ]:
        assert accepts(structure, text, GLM) == allowed, text
    for pieces, allowed in (["<tool_cal", "m>"], True), (["<tool_cal", "l>"], False):
        assert accepts(structure, pieces, GLM) == allowed


def test_with_tools_and_a_format_a_reply_is_a_call_or_json():
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    structure = turn_with(of_one(TEXT), response_format=form).structure
    assert [accepts(structure, text, GLM) for text in ("5", call(1), "Hm")] == [True, True, False]
