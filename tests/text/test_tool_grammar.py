"""Grammars of DeepSeek's tool calls, with no model."""

import json

import jsonschema
import pytest

from dsv4_jax.research.tasks import WEATHER_TOOL
from dsv4_jax.text.chat import Thinking
from dsv4_jax.text.chat.messages import read_response_format
from tests.text.guided import GLM, NANO, accepts, parsed, prompt_with, wander
from tests.text.released import released_tokenizer

REPLY = (
    'Hm, 🙂 <b>.</think>Let me see.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get_weather">\n'
    '<｜DSML｜parameter name="city" string="true">Tromsø</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    "</｜DSML｜tool_calls> and more"
)
ARGUMENTS = {
    "type": "object",
    "properties": {
        "free": {"type": "string"},
        "unit": {"type": "string", "enum": ["°C", "a<b"]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
    },
    "required": ["free", "unit", "days"],
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
STRICT = {"type": "function", "function": {"name": "f", "strict": True, "parameters": ARGUMENTS}}
BARE = {"type": "function", "function": {"name": "g", "strict": True}}


@pytest.mark.parametrize(
    ("parallel", "family"), [(True, None), (False, None), (True, "deepseek_v32")]
)
def test_any_way_through_the_grammar_of_strict_tools_gives_valid_calls(parallel, family):
    prompt = prompt_with([STRICT, BARE], "required", family=family, parallel_calls=parallel)
    counts = set()
    for seed in range(12):
        calls = parsed(prompt, [wander(prompt.structure, seed, favouring="</")])[2]
        counts.add(len(calls))
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), {"f": ARGUMENTS, "g": {"const": {}}}[name])
    assert (counts == {1}) != parallel


@pytest.mark.parametrize("tokenizer", [NANO, GLM])
def test_a_strict_tool_may_have_a_union_at_its_root(tokenizer):
    def variant(kind, schema):
        return {"properties": {"kind": {"const": kind}, "id": schema}, "required": ["kind", "id"]}

    schema = {
        "oneOf": [variant("name", {"enum": ["12"]}), {"$ref": "#/$defs/numbered"}],
        "$defs": {"numbered": variant("number", {"enum": [12]})},
    }
    tool = {"function": {"name": "f", "strict": True, "parameters": schema}}
    fields = {"tokenizer": tokenizer, "thinking": Thinking(False), "parallel_calls": False}
    prompt = prompt_with([tool], "required", **fields)
    said = (wander(prompt.structure, seed, tokenizer=tokenizer) for seed in range(8))
    made = {parsed(prompt, [text])[2][0][1] for text in said}
    assert made == {'{"kind": "name", "id": "12"}', '{"kind": "number", "id": 12}'}


@pytest.mark.parametrize("tokenizer", [NANO, GLM])
def test_references_of_a_strict_tool_point_into_its_whole_schema(tokenizer):
    properties = {
        "kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
        "size": {"oneOf": [{"enum": [1, 2]}, {"enum": [3]}, {"enum": [2], "minimum": 9}]},
        "same": {"$ref": "#/properties/size/oneOf/1"},
    }
    labels = {"$id": "https://example.com/tree", "deprecated": False, "x-order": 1}
    schema = {"type": "object", "properties": properties, "required": [*properties], **labels}
    schema["additionalProperties"] = False
    tool = {"function": {"name": "f", "strict": True, "parameters": schema}}
    fields = {"tokenizer": tokenizer, "thinking": Thinking(False), "parallel_calls": False}
    prompt = prompt_with([tool], "required", **fields)
    said = (wander(prompt.structure, seed, "{]", tokenizer) for seed in range(12))
    made = [json.loads(parsed(prompt, [text])[2][0][1]) for text in said]
    for arguments in made:
        jsonschema.validate(arguments, schema)
    assert any(arguments["kids"] for arguments in made)


def test_a_strict_tool_whose_grammar_would_be_quadratic_is_refused():
    properties = {f"a{index}": {"$ref": "#"} for index in range(1000)}
    tool = {"function": {"name": "f", "strict": True, "parameters": {"properties": properties}}}
    with pytest.raises(ValueError, match="too many references"):
        prompt_with([tool])


def test_with_one_call_at_most_a_reply_may_still_be_text_or_text_and_a_call():
    prompt = prompt_with([WEATHER_TOOL], tokenizer=released_tokenizer(), parallel_calls=False)
    said = REPLY.partition("</think>")[2].removesuffix(" and more")
    call = said[said.index("<｜DSML｜invoke") : said.index("</｜DSML｜tool_calls")]
    tokenizer = released_tokenizer()
    for text, allowed in [
        ("1 < 2", True),
        (said, True),
        (said.replace(call, call * 2), False),
        (said.replace("get_weather", "other"), False),
    ]:
        assert accepts(prompt.structure, text, tokenizer) == allowed, text


@pytest.mark.parametrize(
    "parameters",
    [{"type": "object", "minProperties": 1}, {"type": "object", "properties": {"a": 5}}],
)
def test_a_strict_tool_whose_schema_cannot_be_enforced_is_refused(parameters):
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}
    with pytest.raises(ValueError, match=r"tool|schema"):
        prompt_with([tool])


@pytest.mark.parametrize(("schema", "answer"), [({"type": "integer"}, "5"), (True, '"any"')])
def test_with_tools_and_a_format_a_reply_is_a_call_or_json(schema, answer):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    fields = {"tokenizer": released_tokenizer(), "answer": read_response_format(form)}
    structure = prompt_with([WEATHER_TOOL], **fields).structure
    call = REPLY.partition("Let me see.")[2].removesuffix(" and more")
    verdicts = [accepts(structure, text, released_tokenizer()) for text in (answer, call, "Hm")]
    assert verdicts == [True, True, False]
