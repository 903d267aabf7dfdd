"""Reads a tool's schema for its arguments' types, and turns what a model wrote into JSON."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_core import from_json

ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Names that hand-written schemas use for JSON's types.
TYPE_ALIASES = {kind.__name__.lower(): name for kind, name in TYPE_NAMES.items()}
TYPE_ALIASES |= {"text": "string", "double": "number", "none": "null"}
MOST_BRANCHES = 1000  # a schema may refer to itself
MOST_MERGED = 100_000  # keys of a schema that are copied while its root is expanded
COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}
TYPING_KEYWORDS = COMBINATORS | {"type", "enum", "const"}
ARRAY_INDEX = re.compile("0|[1-9][0-9]{0,17}")  # as a JSON pointer spells one
LONGEST_REPAIR = 1 << 16  # characters; Python's parser needs far more memory than its input
NOT_JSON = object()


@dataclass(frozen=True)
class Function:
    """Describes a tool that the model may call."""

    name: str
    schema: dict[str, Any]  # of its arguments
    strict: bool = False  # whether a grammar holds the arguments to the schema
    definition: dict[str, Any] = field(default_factory=dict)  # as the prompt shows it

    @cached_property
    def variants(self) -> list[dict[str, Any]]:
        """Expands the schema's root unions and references. The arguments obey one variant."""
        found: list[dict[str, Any]] = []
        pending: list[tuple[dict[str, Any], list[Any]]] = [({}, [self.schema])]
        copied = 0
        for _ in range(MOST_BRANCHES):
            merged, (schema, *rest) = pending.pop()
            schema = schema if isinstance(schema, dict) else {}
            merged = _merged(merged, schema)
            rest += _listed(schema.get("allOf"))[:MOST_BRANCHES]
            rest += _members({"$ref": schema.get("$ref")}, self.schema) or []
            if members := _listed(schema.get("anyOf") or schema.get("oneOf"))[:MOST_BRANCHES]:
                rest = rest[:MOST_BRANCHES]
                pending += [(merged, [member, *rest]) for member in reversed(members)]
                del pending[:-MOST_BRANCHES]
            elif rest:
                pending.append((merged, rest[:MOST_BRANCHES]))
            else:
                found.append(merged)
            if not pending:
                return found
            copied += len(merged) + len(merged["properties"]) + len(merged["required"])
            if copied > MOST_MERGED:
                break
        return [_merged({}, self.schema) | {"allOf": []}]

    def declares(self, name: str) -> bool:
        return any(name in variant["properties"] for variant in self.variants)

    def argument(self, name: str, earlier: Mapping[str, Any]) -> "Argument":
        """Returns what the schema allows for the argument `name`.

        `earlier` arguments, such as a union's tag, may rule variants out.
        """
        variants = [it for it in self.variants if _admits(it, earlier)] or self.variants
        schemas = [it["properties"][name] for it in variants if name in it["properties"]]
        schemas = schemas or [schema for it in variants for schema in _undeclared(it)]
        return self.obeying(schemas[0] if len(schemas) == 1 else {"anyOf": schemas})

    def obeying(self, schema: Any) -> "Argument":
        """Returns the `Argument` for `schema`, with references resolved in this tool's schema."""
        return Argument(_branches(schema, self.schema), self.strict)


class Argument(NamedTuple):
    """Describes the values that one argument of a tool may take."""

    branches: list[dict[str, Any]]  # the schemas of which it obeys one
    strict: bool

    @property
    def types(self) -> set[str]:
        """Returns the JSON types that the argument may have."""
        names = {name for branch in self.branches for name in _types(branch)}
        return names | {"integer"} if "number" in names else names

    @property
    def is_any_text(self) -> bool:
        """Says whether only the argument's type is constrained, and may be a string."""
        plain = all(set(branch) - ANNOTATIONS <= {"type"} for branch in self.branches)
        return plain and "string" in self.types

    @property
    def choices(self) -> list[str] | None:
        """Returns the strings that the argument may be, if its schema only lists them."""
        branch, *others = self.branches
        listed = branch.get("enum", [branch.get("const")])
        alone = not others and len(set(branch) - ANNOTATIONS - {"type"}) == 1
        texts = isinstance(listed, list) and all(isinstance(each, str) for each in listed)
        return listed if alone and texts and listed and self.types == {"string"} else None

    @property
    def is_quoted(self) -> bool:
        """Says whether the value is written as JSON, with quotes around a string.

        A string goes bare, as the model prefers, unless its constraints need JSON's grammar.
        """
        return self.strict and not self.is_any_text and not self.choices

    def is_text(self, declared: bool | None) -> bool:
        """Says whether the value is a string as written, whatever it turns out to hold.

        `declared` is whether the markup calls it a string. GLM's does not say.
        """
        if declared is None:
            return self.types == {"string"} and not self.is_quoted
        return declared and "string" in self.types

    def as_json(self, written: str, declared: bool | None) -> str:
        """Returns JSON of a type that the schema allows, if `written` can be read as one.

        Failing that it returns what was written, as JSON or else as a string.
        """
        types, value = self.types, parse_json(written)
        keeps_quotes = declared is None and not self.is_quoted and "string" in types
        if TYPE_NAMES.get(type(value)) in (types - {"string"} if keeps_quotes else types):
            return written.strip()
        if "string" in types:
            return to_json(written)
        repaired = parse_json(value) if isinstance(value, str) else value
        repaired = python_literal(written) if repaired is NOT_JSON else repaired
        if isinstance(repaired, float) and repaired.is_integer():
            repaired = int(repaired)
        if TYPE_NAMES.get(type(repaired)) in types:
            return to_json(repaired)
        if types - {"null"} == {"array"} and written.strip()[:1] not in ("", "["):
            return to_json([written if value is NOT_JSON else value])  # a lone item
        return to_json(written) if value is NOT_JSON else written.strip()


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def parse_json(text: str) -> Any:
    """Parses JSON. Returns NOT_JSON for what a strict parser would refuse, such as NaN or 1e999."""
    try:
        to_json(value := from_json(text.encode()))
    except ValueError:
        return NOT_JSON
    return value


def python_literal(text: str) -> Any:
    """Reads `True`, `None`, single quotes, trailing commas, `007` and raw line breaks."""
    if (word := text.strip().lower()) in ("true", "false", "null"):
        return json.loads(word)
    for read in (lambda source: json.loads(source, strict=False), ast.literal_eval, int):
        try:
            with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
                return parse_json(to_json(read(text.strip() * (len(text) <= LONGEST_REPAIR))))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return NOT_JSON


def _merged(outer: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    """Joins two schemas of one object, leaving their combinators out."""
    properties = dict(outer.get("properties", {}))
    inner_properties = inner.get("properties")
    for name, schema in inner_properties.items() if isinstance(inner_properties, dict) else ():
        both = isinstance(schema, dict) and isinstance(properties.get(name), dict)
        properties[name] = properties[name] | schema if both else schema
    required = {*outer.get("required", ()), *map(str, _listed(inner.get("required")))}
    plain = {key: value for key, value in inner.items() if key not in COMBINATORS}
    return outer | plain | {"properties": properties, "required": required}


def _admits(variant: dict[str, Any], arguments: Mapping[str, Any]) -> bool:
    """Says whether `arguments` agree with every `const` and `enum` among a variant's properties."""
    for name, schema in variant["properties"].items():
        if name in arguments and isinstance(schema, dict):
            listed = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
            if listed and arguments[name] not in listed:
                return False
    return True


def _undeclared(variant: dict[str, Any]) -> list[Any]:
    """Returns the schemas that a property may obey if `properties` lacks it.

    No pattern is matched against the name, since a caller's regex could take for ever.
    """
    patterns, additional = variant.get("patternProperties"), variant.get("additionalProperties")
    schemas = list(patterns.values()) if isinstance(patterns, dict) else []
    return schemas + [additional] * bool(additional) or [None]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _branches(schema: Any, root: Any) -> list[dict[str, Any]]:
    """Returns the alternatives of `schema`, with its unions and references expanded.

    A branch that has further constraints from outside is marked with an empty `allOf`.
    """
    found, pending = [], [(schema, False)]
    for _ in range(MOST_BRANCHES):
        schema, narrowed = pending.pop()
        if not isinstance(schema, dict):
            schema, narrowed = {}, narrowed or schema not in (None, True)
        if members := None if "type" in schema else _members(schema, root):
            narrowed |= len(set(schema) - ANNOTATIONS) > 1 or "oneOf" in schema
            narrowed |= len(_listed(schema.get("allOf"))) > 1
            pending += [(member, narrowed) for member in members]
        else:
            found.append(schema | {"allOf": []} if narrowed else schema)
        if not pending:
            return found
        if len(pending) > MOST_BRANCHES:
            break
    return [{"allOf": []}]


def _members(schema: dict[str, Any], root: Any) -> list[Any] | None:
    """Returns the schemas that a local reference, a union or an `allOf` stands for.

    Of an `allOf`, that is the first member that says something of the type.
    """
    if isinstance(path := schema.get("$ref"), str) and path.startswith("#"):
        for step in path.split("/")[1:]:
            if isinstance(root, list) and ARRAY_INDEX.fullmatch(step) and int(step) < len(root):
                root = root[int(step)]
            else:
                root = root.get(step, False) if isinstance(root, dict) else False
        return [root]
    every = _listed(schema.get("allOf"))
    typed = [it for it in every if isinstance(it, dict) and not TYPING_KEYWORDS.isdisjoint(it)]
    members = schema.get("anyOf") or schema.get("oneOf")
    members = every if len(every) == 1 else members or typed[:1] or None
    return members if isinstance(members, list) else None


def _types(schema: dict[str, Any]) -> list[str]:
    if named := schema.get("type"):
        spelt = (str(name).lower() for name in (named if isinstance(named, list) else [named]))
        names = [TYPE_ALIASES.get(name, name) for name in spelt]
        return names + ["null"] * (schema.get("nullable") is True)
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    kinds = map(type, listed) if isinstance(listed, list) else TYPE_NAMES
    return [TYPE_NAMES[kind] for kind in kinds]
