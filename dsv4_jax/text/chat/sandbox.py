"""Runs chat templates, which are untrusted code, in Jinja as transformers sets it up.

Jinja's sandbox keeps a template from files and from Python. Only a process can bound its time and
memory, so templates run in children, which execute this file and import nothing else of ours.
`template.Renderer` starts them.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

CPU_SECONDS = 5  # for one prompt
MEMORY_BYTES = 1 << 30
PROMPT_CHARACTERS = 1 << 26


class _Generation(Extension):
    """Accepts `{% generation %}`, which marks what a trainer should learn and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Refuses names that start with `_`, since Python and Jinja call some outside the sandbox."""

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
    """Replaces Jinja's `tojson` filter, which sorts keys and escapes HTML."""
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
    """Returns the names of the variables that a template reads."""
    return {name.name for name in SANDBOX.parse(source).find_all(nodes.Name) if name.ctx == "load"}


def _serve() -> None:
    """Answers each line of standard input. The timer's signal ends the process, as by default."""
    if sys.platform == "linux":  # macOS refuses this limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    compiled = functools.cache(SANDBOX.from_string)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            source, variables = json.loads(line)
            if len(prompt := compiled(source).render(variables)) > PROMPT_CHARACTERS:
                raise TemplateError(f"it writes more than {PROMPT_CHARACTERS:,} characters")
            answer = json.dumps([prompt, None])
        except MemoryError:
            return
        except Exception as error:  # a template may raise anything
            answer = json.dumps([None, str(error)[:1000]])
        print(answer, flush=True)


if __name__ == "__main__":
    _serve()
