"""Parsing replies in each markup, and constraining GLM's, with no model."""

import json
import random

import jsonschema
import pytest

from dsv4_jax.text.chat import Thinking
from dsv4_jax.text.chat.messages import read_response_format
from tests.text.guided import GLM, NANO, accepts, parsed, prompt_with, wander
from tests.text.test_tool_grammar import ARGUMENTS

TEXT, NULL, INTEGER = {"type": "string"}, {"type": "null"}, {"type": "integer"}


def offering(schema, thinks=False, strict=False, tokenizer=GLM, **fields):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
    return prompt_with([tool], tokenizer=tokenizer, thinking=Thinking(thinks), **fields)


def of_one(schema):
    definitions = {"text": TEXT, "loop": {"$ref": "#/$defs/loop"}}
    return {"type": "object", "properties": {"a": schema}, "$defs": definitions}


def call(value, key="a", name="f"):
    return f"<tool_call>{name}<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"


TRICKY = ' <b>"\\\n</arg <tool_call></think></｜DSML｜parameter> '
SPACED = "<tool_call> f\n<arg_key>b </arg_key>\n<arg_value> 1 </arg_value>\n</tool_call>"
ONE = [("f", '{"a": "1"}')]


@pytest.mark.parametrize(
    ("said", "reason", "expected"),
    [
        (f"1 < 2</think>So <t{call(1)} more", "stop", ("1 < 2", "So <t more", ONE)),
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
        ("</think><tool_call>f<arg_key>a</arg_key><arg_value>1</tool_call>", "stop", ("", "", ONE)),
        (
            "</think><tool_call>f<arg_key>a</arg_key>1</arg_value></tool_call>",
            "stop",
            ("", "", ONE),
        ),
        ('</think><tool_call>f{"a": 1}</tool_call>', "stop", ("", "", ONE)),
        ("</think>So <tool_call>f", "length", ("", "So <tool_call>f", [])),
        (f"</think>{call('abc')[:-25]}", "length", ("", "", [("f", '{"a": "ab')])),
    ],
)
def test_a_reply_parses_the_same_wherever_it_is_cut(said, reason, expected):
    prompt = offering(of_one(TEXT), thinks=True)
    for pieces in [list(said), *([said[:at], said[at:]] for at in range(len(said)))]:
        assert parsed(prompt, pieces, reason) == expected, pieces


def test_a_string_argument_is_sent_before_it_ends():
    assert offering(of_one(TEXT)).parser().push(call("so far")[:-24])[-1].text == "so far"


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
    ((_, arguments),) = parsed(offering(of_one(schema)), [call(written)])[2]
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


def test_any_key_gives_valid_json():
    ((_, arguments),) = parsed(offering(of_one(TEXT)), [call(1, key='é"\\\t\\"x')])[2]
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
    prompt = offering(schema, parallel_calls=not one_call, strict=True, tool_choice="required")
    counts, keys = set(), set()
    for seed in range(24):
        calls = parsed(prompt, [wander(prompt.structure, seed, tokenizer=GLM)])[2]
        counts.add(len(calls))
        for _, arguments in calls:
            jsonschema.validate(made := json.loads(arguments), schema)
            keys |= set(made)
    assert (counts == {1}) == one_call
    assert keys == set(schema["properties"])


def test_a_grammar_allows_what_glm_would_write_and_no_tag_that_is_spelt_out():
    schema = of_one({"type": ["string", "null"]})
    structure = offering(schema, parallel_calls=False, strict=True).structure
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
    structure = offering(of_one(TEXT), answer=read_response_format(form)).structure
    assert [accepts(structure, text, GLM) for text in ("5", call(1), "Hm")] == [True, True, False]


def dsml(text):
    return text.replace("@", "｜DSML｜")


def parameter(value, string="true", key="a"):
    return f'<@parameter name="{key}" string="{string}">{value}</@parameter>\n'


def block(inside):
    return f'\n\n<@tool_calls>\n<@invoke name="f">\n{inside}</@invoke>\n</@tool_calls>'


WHOLE = block(parameter(1))


@pytest.mark.parametrize(
    ("said", "reason", "expected"),
    [
        (f"Hm, 🙂 <b>.</think>So.{WHOLE} more", "stop", ("Hm, 🙂 <b>.", "So. more", ONE)),
        (f"</think>{WHOLE}{WHOLE}\n", "stop", ("", "", ONE * 2)),
        (f"Hm.{WHOLE}", "stop", ("Hm.", "", ONE)),
        (f"Hm.{WHOLE}</think>No.", "stop", (dsml(f"Hm.{WHOLE}"), "No.", [])),
        (f'</think><@invoke name="f">{parameter(1)}</@invoke>', "stop", ("", "", ONE)),
        (f"</think>{WHOLE.replace('tool_calls', 'toolcalls')}", "stop", ("", "", ONE)),
        (f"</think>{block(parameter(1)[:-14])}", "stop", ("", "", ONE)),
        ("</think>" + block('<@parameter name="a">1</@>'), "stop", ("", "", ONE)),
        ("</think>" + block('{"a": "1"}'), "stop", ("", "", ONE)),
        ("</think>" + block(parameter('{"a": "1"}', "false", "arguments")), "stop", ("", "", ONE)),
        (f"</think>{block(parameter(1) + 'oops')}", "stop", ("", "\noops", ONE)),
        (f"</think>{WHOLE.partition('</@p')[0]}", "stop", ("", "", ONE)),
        (f"</think>{WHOLE.partition('</@p')[0]}", "length", ("", "", [("f", '{"a": "1')])),
        ("</think>a\n\n<", "stop", ("", "a\n\n<", [])),
    ],
)
def test_dsml_is_repaired_and_parses_the_same_wherever_it_is_cut(said, reason, expected):
    prompt, said = offering(of_one(TEXT), thinks=True, tokenizer=NANO), dsml(said)
    for pieces in [list(said), *([said[:at], said[at:]] for at in range(len(said)))]:
        assert parsed(prompt, pieces, reason) == expected, pieces


@pytest.mark.parametrize(
    ("schema", "string", "written", "value"),
    [
        (TEXT, "false", "Oslo", "Oslo"),
        (TEXT, "false", "123", "123"),
        (TEXT, "false", '"Oslo"', "Oslo"),
        ({}, "false", "Oslo", "Oslo"),
        ({}, "false", "", ""),
        ({}, "true", "5", "5"),
        (INTEGER, "true", "5", 5),
        (INTEGER, "false", '"5"', 5),
        (INTEGER, "false", "5.0", 5),
        (INTEGER, "false", "five", "five"),
        (INTEGER, "false", "007", 7),
        ({"type": "str"}, "true", "123", "123"),
        ({"type": "STRING"}, "false", "123", "123"),
        ({"type": "int"}, "true", "123", 123),
        ({"allOf": [{"minLength": 1}, TEXT]}, "false", "123", "123"),
        (
            {"$ref": "#/properties/a/$defs/b/anyOf/1", "$defs": {"b": {"anyOf": [NULL, TEXT]}}},
            "false",
            "123",
            "123",
        ),
        ({"type": "number"}, "false", "1e999", "1e999"),
        ({"type": "boolean"}, "false", "True", True),
        ({"type": ["integer", "null"]}, "false", "None", None),
        ({"type": "array"}, "false", "['a', 1,]", ["a", 1]),
        ({"type": "array"}, "true", "a.txt", ["a.txt"]),
        ({"type": "object"}, "true", '{"b": "1\n2"}', {"b": "1\n2"}),
    ],
)
def test_in_dsml_the_schema_outranks_the_string_attribute(schema, string, written, value):
    said = dsml(block(parameter(written, string)))
    ((_, arguments),) = parsed(offering(of_one(schema), tokenizer=NANO), [said])[2]
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


def test_an_undeclared_argument_has_the_type_of_the_pattern_properties():
    assert parsed(offering({"patternProperties": {"^a": TEXT}}), [call(1)])[2] == ONE


@pytest.mark.parametrize("keyword", ["oneOf", "anyOf", "allOf"])
def test_a_type_is_found_under_a_union_at_the_root(keyword):
    schema = {
        "type": "object",
        keyword: [{"properties": {"b": INTEGER}}, {"properties": {"a": TEXT}}],
    }
    assert parsed(offering(schema), [call(1)])[2] == ONE


def test_a_union_s_tag_decides_the_type_of_a_later_argument():
    kinds = {"name": TEXT, "number": INTEGER}
    schema = {"oneOf": [{"properties": {"by": {"const": k}, "a": v}} for k, v in kinds.items()]}
    for kind, value in ("name", "1"), ("number", 1):
        said = call(kind, "by").removesuffix("</tool_call>") + call(1).removeprefix("<tool_call>f")
        assert json.loads(parsed(offering(schema), [said])[2][0][1])["a"] == value


@pytest.mark.parametrize("tokenizer", [NANO, GLM])
def test_any_jumble_of_markup_gives_json_arguments_however_it_is_cut(tokenizer):
    prompt, rng = offering(of_one(INTEGER), thinks=True, tokenizer=tokenizer), random.Random(0)
    sample = (
        call(1) if tokenizer is GLM else dsml(block(parameter(1) + parameter("[", "false", "b")))
    )
    tags = [f"<{piece}" for piece in sample.split("<")[1:]]
    bits = [*tags * 3, "</think>", "\n\n", '"', "\\", "<", '{"a": 1}', "NaN", '"\\ud800"', "x"]
    calls = 0
    for _ in range(1500):
        said = "</think>" * rng.randint(0, 1) + "".join(rng.choices(bits, k=rng.randint(1, 14)))
        whole = parsed(prompt, [said])
        assert parsed(prompt, list(said)) == whole
        assert parsed(prompt, list(said), "length") == parsed(prompt, [said], "length")
        for _, arguments in whole[2]:
            assert isinstance(json.loads(arguments, parse_constant=pytest.fail), dict)
            calls += 1
    assert calls > 300
