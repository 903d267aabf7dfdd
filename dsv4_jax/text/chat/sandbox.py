"""Runs chat templates, which are untrusted code, in Jinja as transformers sets it up.

Jinja's sandbox keeps a template from files and from Python. Only a process can bound its time and
memory, so templates run in children, which execute this file and import nothing else of ours.
"""

import functools
import json
import os
import resource
import select
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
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
POLL_MILLISECONDS = 50
NICENESS = 10  # so that the engine has the processors first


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


class Renderer:
    """Renders in a child process, which is kept for the next prompt. Threads may share it."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _kill, self._idle)

    def render(
        self, source: str, variables: dict[str, Any], check_cancelled: Callable[[], None]
    ) -> str:
        """Renders the template `source`. Raises ValueError if it fails or exceeds a limit.

        `check_cancelled` is called while the child works. If it raises, the child is killed.
        """
        request = json.dumps([source, variables]).encode() + b"\n"
        child = self._take()
        assert child.stdin
        assert child.stdout
        try:
            with suppress(BrokenPipeError):  # its silence is reported below
                child.stdin.write(request)
                child.stdin.flush()
            answered = select.poll()
            answered.register(child.stdout, select.POLLIN)
            while not answered.poll(POLL_MILLISECONDS):
                check_cancelled()
            if not (line := child.stdout.readline()).endswith(b"\n"):
                raise ValueError(
                    f"it needs more than {CPU_SECONDS} s of processor time, or more than "
                    f"{MEMORY_BYTES >> 20} MiB of memory"
                )
        except BaseException:
            _kill([child])
            raise
        self._idle.append(child)
        prompt, fault = json.loads(line)
        if fault is not None:
            raise ValueError(fault)
        return prompt

    def _take(self) -> "subprocess.Popen[bytes]":
        """Returns an idle child that is still alive, or else starts a new one."""
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _kill([child])
            return child
        # In a group of its own, so that Ctrl-C in a terminal leaves it alone.
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
        niceness = os.getpriority(os.PRIO_PROCESS, 0)
        # The parent sets the priority, since starting up is the child's costliest part.
        os.setpriority(os.PRIO_PROCESS, child.pid, niceness + NICENESS)
        return child


def _kill(children: "list[subprocess.Popen[bytes]]") -> None:
    for child in children:
        with suppress(BrokenPipeError), child:
            child.kill()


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
