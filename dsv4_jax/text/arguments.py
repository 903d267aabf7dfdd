"""What a tool's schema says of an argument, for a markup that gives values no type."""

import json
from typing import Any, NamedTuple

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
MOST_BRANCHES = 1000  # a schema may refer to itself


class Function(NamedTuple):
    name: str
    schema: Any  # of its arguments
    strict: bool  # a grammar holds them to it

    def argument(self, name: str) -> "Argument":
        whole, *_ = _branches(self.schema, self.schema)
        properties = whole.get("properties")
        own = properties.get(name) if isinstance(properties, dict) else None
        return Argument(_branches(own, self.schema), self.strict)


class Argument(NamedTuple):
    branches: list[dict[str, Any]]  # the schemas of which it obeys one
    strict: bool

    @property
    def types(self) -> set[str]:
        """The JSON types that it may have."""
        names = {name for branch in self.branches for name in _types(branch)}
        return names | {"integer"} if "number" in names else names

    @property
    def is_any_text(self) -> bool:
        """Whether only its type is constrained, and that may be a string."""
        plain = all(set(branch) - ANNOTATIONS <= {"type"} for branch in self.branches)
        return plain and "string" in self.types

    @property
    def choices(self) -> list[str] | None:
        """The strings that it may be, if its schema does nothing but list them."""
        branch, *others = self.branches
        listed = branch.get("enum", [branch.get("const")])
        alone = not others and len(set(branch) - ANNOTATIONS - {"type"}) == 1
        texts = isinstance(listed, list) and all(isinstance(each, str) for each in listed)
        return listed if alone and texts and listed and self.types == {"string"} else None

    @property
    def is_quoted(self) -> bool:
        """A string goes bare, as the model prefers, unless its constraints need JSON's grammar."""
        return self.strict and not self.is_any_text and not self.choices

    @property
    def is_text(self) -> bool:
        return self.types == {"string"} and not self.is_quoted

    def is_json(self, written: str) -> bool:
        """Otherwise `written` is a string, as it stands."""
        try:
            kind = TYPE_NAMES[type(json.loads(written, parse_constant=int))]  # NaN is refused
        except (ValueError, RecursionError):
            return False
        types = self.types
        return self.is_quoted or "string" not in types or kind in types - {"string"}


def _branches(schema: Any, root: Any) -> list[dict[str, Any]]:
    """Unions and references are opened. What stands beside one is kept as an `allOf`."""
    found, pending = [], [(schema, False)]
    for _ in range(MOST_BRANCHES):
        schema, narrowed = pending.pop()
        if not isinstance(schema, dict):
            schema, narrowed = {}, narrowed or schema not in (None, True)
        if members := None if "type" in schema else _members(schema, root):
            narrowed |= len(set(schema) - ANNOTATIONS) > 1 or "oneOf" in schema
            pending += [(member, narrowed) for member in members]
        else:
            found.append(schema | {"allOf": []} if narrowed else schema)
        if not pending:
            return found
    return [{"allOf": []}]


def _members(schema: dict[str, Any], root: Any) -> list[Any] | None:
    if isinstance(path := schema.get("$ref"), str) and path.startswith("#"):
        for step in path.split("/")[1:]:
            root = root.get(step, False) if isinstance(root, dict) else False
        return [root]
    alone = isinstance(every := schema.get("allOf"), list) and len(every) == 1
    members = every if alone else schema.get("anyOf") or schema.get("oneOf")
    return members if isinstance(members, list) else None


def _types(schema: dict[str, Any]) -> list[str]:
    if named := schema.get("type"):
        return list(map(str, named if isinstance(named, list) else [named]))
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    kinds = map(type, listed) if isinstance(listed, list) else TYPE_NAMES
    return [TYPE_NAMES[kind] for kind in kinds]
