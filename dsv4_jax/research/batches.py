"""Sends a list in batches, and finds which item caused a batch to be refused."""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from rich import progress
from rich.console import Console
from rich.markup import escape

from dsv4_jax.config.checks import error_context

T = TypeVar("T")


def in_batches(
    send: Callable[[Sequence[int]], Sequence[T]],
    order: Sequence[int],
    size: int,
    wheres: Sequence[str],
    title: str,
) -> list[T]:
    """Calls `send` on batches of `size` indices from `order`, and returns the results by index.

    If a batch raises ValueError, its items are sent alone, so that the error can name the faulty
    one by its entry in `wheres`. `title` labels the progress bar.
    """

    def counted(indices: Sequence[int]) -> Sequence[T]:
        if len(results := send(indices)) != len(indices):
            raise ValueError(f"{len(indices)} prompts were sent, and {len(results)} came back.")
        return results

    by_index: dict[int, T] = {}
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    display = {"console": Console(stderr=True), "disable": not sys.stderr.isatty()}
    for indices in progress.track(batches, escape(title), transient=True, **display):  # type: ignore[arg-type]
        try:
            by_index |= zip(indices, counted(indices), strict=True)
        except ValueError as error:
            for index in indices if len(indices) > 1 else ():
                with error_context(wheres[index]):
                    counted([index])
            raise ValueError(f"{wheres[indices[0]]}: {error}") from error
    return [by_index[index] for index in range(len(wheres))]
