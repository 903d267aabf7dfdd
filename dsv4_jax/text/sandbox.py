"""Jinja as transformers sets it up for chat templates, which are code from a stranger."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace


class _Generation(Extension):
    """`{% generation %}` marks what a trainer should learn. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Python and Jinja call some attributes that start with `_`, without asking the sandbox."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name}")
        super().__setitem__(name, value)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
)
SANDBOX.filters["tojson"] = _tojson
SANDBOX.globals.update(
    # The class would offer its unbound methods, with which any mapping can be changed.
    dict=lambda *items, **named: dict(*items, **named),
    namespace=_Namespace,
    raise_exception=_raise_exception,
    strftime_now=lambda form: datetime.now().strftime(form),
)


def names_read(source: str) -> set[str]:
    return {name.name for name in SANDBOX.parse(source).find_all(nodes.Name) if name.ctx == "load"}
