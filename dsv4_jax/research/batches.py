"""Works through a list a batch at a time, and finds the item that a refusal was about."""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from rich import progress
from rich.console import Console
from rich.markup import escape

from dsv4_jax.research.records import blaming

T = TypeVar("T")


def in_batches(
    send: Callable[[Sequence[int]], Sequence[T]],
    order: Sequence[int],
    size: int,
    wheres: Sequence[str],
    title: str,
) -> list[T]:
    """`send` takes places in the list, in `order`. The results are in the list's own order."""

    def counted(places: Sequence[int]) -> Sequence[T]:
        if len(results := send(places)) != len(places):
            raise ValueError(f"{len(places)} prompts were sent, and {len(results)} came back.")
        return results

    done: dict[int, T] = {}
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    shown = {"console": Console(stderr=True), "disable": not sys.stderr.isatty()}
    for places in progress.track(batches, escape(title), transient=True, **shown):  # type: ignore[arg-type]
        try:
            done |= zip(places, counted(places), strict=True)
        except ValueError as error:
            for place in places if len(places) > 1 else ():
                with blaming(wheres[place]):
                    counted([place])
            raise ValueError(f"{wheres[places[0]]}: {error}") from error
    return [done[place] for place in range(len(wheres))]
