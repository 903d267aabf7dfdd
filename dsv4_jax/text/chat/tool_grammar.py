"""Writes Lark grammars that hold a reply's tool calls to each family's markup."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from dsv4_jax.text.chat.arguments import ANNOTATIONS, Function, to_json
from dsv4_jax.text.grammar import JSON_WHITESPACE, literal
from dsv4_jax.text.tokenizer import TOOL_MARK, Tokenizer

# These constrain a tool's arguments as a whole, which a grammar of one argument at a time cannot.
UNENFORCEABLE = {
    *("allOf", "const", "enum", "not", "if", "minProperties", "maxProperties", "propertyNames"),
    *("patternProperties", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"),
}
MOST_SCHEMA_CHARACTERS = 1 << 24  # in all the copies of a tool's schema that its grammar holds

CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY, VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Calls(NamedTuple):
    """Says which tool calls a reply may or must make, and what it may be if it makes none."""

    functions: Sequence[Function]
    opened: bool  # the prompt has begun the block of calls
    required: bool
    parallel: bool
    answer_schema: Any | None  # of a reply that calls nothing; otherwise that is any text


@dataclass(frozen=True)
class Dsml:
    """Describes DeepSeek's tool-call markup. Its releases differ in the names of the elements."""

    block: str
    invoke: str = "invoke"
    parameter: str = "parameter"
    tokens: ClassVar = (TOOL_MARK,)

    @property
    def opening(self) -> str:
        return f"\n\n<{TOOL_MARK}{self.block}>\n"

    def grammar(self, calls: Calls, tokenizer: Tokenizer) -> str:
        """Returns the Lark grammar of the replies that `calls` allows."""
        if calls.opened:
            start = "calls"
        elif calls.required:
            start = r'"\n\n<" block'
        elif calls.answer_schema is None:
            start = r"/(?s:.*)/ | /(?s:.*)</ block"
        else:
            start = rf'{_json(calls.answer_schema)} | "\n\n<" block'
        functions = " | ".join(map(self._call, calls.functions))
        (mark,) = token_rules(self.tokens, tokenizer)
        rules = [
            f"start: {start}",
            f"mark: {mark}",
            rf'block: mark "{self.block}>\n" calls',
            f'calls: call{"+" * calls.parallel} "</" mark "{self.block}>"',
            rf'call: "<" mark "{self.invoke} name=\"" ({functions}) end_call',
            rf'end_call: "</" mark "{self.invoke}>\n"',
            rf'parameter: "<" mark "{self.parameter} name=\""',
            rf'end_parameter: mark "{self.parameter}>\n"',
            f"any_text: {literal(_string_flag(True))} /(?s:.*)<\\//",
            f'any_json: {literal(_string_flag(False))} {_json({})} "</"',
            r'any_parameter: parameter /[^"\n]+/ (any_text | any_json) end_parameter',
        ]
        return "\n".join(rules)

    def _call(self, function: Function) -> str:
        def parameter(name: str, schema: Any) -> str:
            return f"parameter {literal(name)} {_value(schema, function)} end_parameter"

        return " ".join([literal(f'{function.name}">\n'), _parameters(function, parameter)])


@dataclass(frozen=True)
class GlmTags:
    """Describes GLM's tool-call markup: a name, then keys and values.

    Only the schema tells a string from JSON.
    """

    tokens: ClassVar = CALL, END_CALL, KEY, END_KEY, VALUE, END_VALUE

    def grammar(self, calls: Calls, tokenizer: Tokenizer) -> str:
        """Returns the Lark grammar of the replies that `calls` allows."""
        if calls.required:
            start = "calls"
        elif calls.answer_schema is None:
            start = "TEXT | TEXT? calls"
        else:
            start = f"{_json(calls.answer_schema)} | calls"
        call, end_call, key, end_key, value, end_value = token_rules(self.tokens, tokenizer)
        rules = [
            f"start: {start}",
            f"calls: call{'+' * calls.parallel}",
            f"call: {call} ({' | '.join(map(self._call, calls.functions))}) {end_call}",
            f"key: {key}",
            f"value: {end_key} {value}",
            f"end_value: {end_value}",
            # The reply is parsed as text, so a tag that is spelt out would count as one.
            f"TEXT: {_without(CALL)}",
            f"ANY_TEXT: {_without(END_VALUE)}",
            r"any_parameter: key /[^<\n]+/ value ANY_TEXT end_value",
        ]
        return "\n".join(rules)

    def _call(self, function: Function) -> str:
        def parameter(name: str, schema: Any) -> str:
            argument = function.obeying(schema)
            if argument.is_quoted:
                written = _argument_json(schema, function)
            else:
                written = " | ".join(map(literal, argument.choices or ())) or "ANY_TEXT"
            return f"key {literal(name)} value ({written}) end_value"

        return " ".join([literal(function.name), _parameters(function, parameter)])


@dataclass(frozen=True)
class JsonCalls:
    """Describes the tool-call markup of Qwen and Hermes: a JSON object between two tags."""

    tokens: ClassVar = CALL, END_CALL

    def grammar(self, calls: Calls, tokenizer: Tokenizer) -> str:
        """Returns the Lark grammar of the replies that `calls` allows."""
        if calls.required:
            start = "GAP? calls"
        elif calls.answer_schema is None:
            start = "TEXT | TEXT? calls"
        else:
            start = f"GAP? ({_json(calls.answer_schema)} | calls)"
        call, end_call = token_rules(self.tokens, tokenizer)
        functions = " | ".join(map(self._call, calls.functions))
        rules = [
            f"start: {start}",
            "calls: call" + r' ("\n" call)*' * calls.parallel,
            rf'call: {call} ({functions}) "}}\n" {end_call}',
            r"GAP: /\n{1,2}/",  # as follows a thought
            f"TEXT: {_without(CALL)}",
        ]
        return "\n".join(rules)

    def _call(self, function: Function) -> str:
        schema: dict[str, Any] = {"type": "object"}
        if function.strict:
            closed = schema | {"additionalProperties": False}
            variants = [
                closed | {"properties": properties, "required": sorted(required)}
                for properties, required in _strict_variants(function)
            ]
            schema = {"anyOf": variants}
        head = f'\n{{"name": {to_json(function.name)}, "arguments": '
        return f"{literal(head)} {_argument_json(schema, function)}"


Markup = Dsml | GlmTags | JsonCalls


def token_rules(spellings: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """Returns the Lark terminal of each token. Raises ValueError if the tokenizer lacks one."""
    if missing := [token for token in spellings if tokenizer.token_id(token) is None]:
        raise ValueError(f"tools need a tokenizer with the token {missing[0]}.")
    return [f"<[{tokenizer.token_id(token)}]>" for token in spellings]


def _parameters(function: Function, rule: Callable[[str, Any], str]) -> str:
    """Returns the rule for a tool's parameters, in schema order as `llguidance` has for JSON."""
    if not function.strict:
        return "any_parameter*"
    schemas = [schema for it in function.variants for schema in it["properties"].values()]
    if sum(map(_refers, schemas)) * len(json.dumps(function.schema)) > MOST_SCHEMA_CHARACTERS:
        raise ValueError(f"tools: the strict tool {function.name} has too many references.")
    alternatives = []
    for properties, required in _strict_variants(function):
        written = (
            f"({rule(name, schema)}){'' if name in required else '?'}"
            for name, schema in properties.items()
        )
        alternatives.append(" ".join(written) or '""')
    return f"({' | '.join(alternatives)})"


def _strict_variants(function: Function) -> Iterator[tuple[dict[str, Any], set[str]]]:
    """Yields each form of a strict tool's arguments: its properties, and which are required."""
    for variant in function.variants:
        if unknown := UNENFORCEABLE.intersection(variant):
            raise ValueError(
                f"tools: the parameters of the strict tool {function.name} must be an object with "
                f"properties, and no {min(unknown)} beside them."
            )
        if not all(isinstance(it, dict | bool) for it in variant["properties"].values()):
            raise ValueError(f"tools: a property of the strict tool {function.name} is no schema.")
        yield variant["properties"], variant["required"].intersection(variant["properties"])


def _value(schema: Any, function: Function) -> str:
    """Returns the DSML rule for an argument's value.

    A string goes unquoted, as the model prefers, unless its constraints need JSON's grammar.
    """
    if not isinstance(schema, dict):
        return f'{literal(_string_flag(False))} {_json(schema)} "</"'
    if not (keywords := set(schema) - ANNOTATIONS):
        return "(any_text | any_json)"
    if schema.get("type") == "string":
        if keywords == {"type"}:
            return "any_text"
        choices = schema.get("enum")
        if keywords == {"type", "enum"} and choices and isinstance(choices, list):
            return f"({' | '.join(literal(f'{_string_flag(True)}{each}</') for each in choices)})"
    return f'{literal(_string_flag(False))} {_argument_json(schema, function)} "</"'


def _argument_json(schema: Any, function: Function) -> str:
    """Returns the rule for an argument as JSON. Its references point into the tool's schema."""
    if _refers(schema):
        root = {key: it for key, it in function.schema.items() if key not in ("$id", "$schema")}
        schema = schema | {"$defs": {"root": root}}
    return _json(_rewritten(schema))


def _refers(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)


def _rewritten(schema: Any) -> Any:
    """Points local references at `#/$defs/root`, and turns `oneOf` into `anyOf`.

    No grammar can make sure that only one of several overlapping branches matches.
    """
    if isinstance(schema, list):
        return list(map(_rewritten, schema))
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rewritten(value) for key, value in schema.items()}
    if isinstance(path := schema.get("$ref"), str) and path.partition("/")[0] == "#":
        moved["$ref"] = "#/$defs/root" + re.sub(r"/oneOf(?=/\d)", "/anyOf", path[1:])
    if isinstance(moved.get("oneOf"), list) and "anyOf" not in moved:
        moved["anyOf"] = moved.pop("oneOf")
    return moved


def _without(tag: str) -> str:
    return f"/(?s:.*)/ & ~(/(?s:.*)/ {literal(tag)} /(?s:.*)/)"


def _string_flag(is_string: bool) -> str:
    return f'" string="{json.dumps(is_string)}">'


def _json(schema: Any) -> str:
    keywords = schema if isinstance(schema, dict) else {"allOf": [schema]}  # true, or false
    return "%json " + json.dumps({"x-guidance": JSON_WHITESPACE} | keywords)
