"""Keeps track of the small programs that pack and place weights, so that they can be freed.

They are compiled for each shape of each model. On a CPU, every program holds memory mappings, and
a process that runs out of those crashes.
"""

from collections.abc import Callable
from typing import Any

import jax

_PROGRAMS: list[Any] = []


def loading_jit(function: Callable[..., Any], **options: Any) -> Any:
    """Works like `jax.jit`, for a function that is defined once, at the top of a module."""
    _PROGRAMS.append(program := jax.jit(function, **options))
    return program


def free_loading_programs() -> None:
    """Drops what has been compiled. Each program compiles again when it is next needed."""
    for program in _PROGRAMS:
        program.clear_cache()
