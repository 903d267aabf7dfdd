"""Keeps track of what an engine has given up of its devices' memory, under vLLM's names."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dsv4_jax.runtime.device import Device
from dsv4_jax.runtime.sleep import TAGS


class Sleep:
    """Puts a device to sleep and wakes it. `tags` lists what is asleep."""

    def __init__(self, runner: Device) -> None:
        self._runner = runner
        self.tags: list[str] = []
        self._has_dropped_weights = False

    def begin(self, level: int) -> None:
        check_level(level)

        def sleep() -> None:
            self._runner.sleep(keeps_weights=level == 1)
            self.tags = list(TAGS)
            self._has_dropped_weights |= level == 2

        _uninterrupted(sleep)

    def wake_up(self, tags: Any = None) -> None:
        """Wakes what `tags` lists, or everything. After a MemoryError it can be tried again."""
        is_list = isinstance(tags, list | tuple) and tags and all(tag in TAGS for tag in tags)
        if not (is_list or tags is None):
            raise ValueError(f"tags must be a list of some of {', '.join(TAGS)}; got {tags!r}.")

        def wake() -> None:
            for tag in [tag for tag in self.tags if tag in (tags or TAGS)]:
                self._runner.wake_up(tag)
                self.tags.remove(tag)

        _uninterrupted(wake)

    @property
    def obstacle(self) -> str | None:
        """Says why no step can run, or returns None if one can."""
        if self.tags:
            return "The engine is asleep. Call wake_up first."
        count, names = self._runner.lost_tensors() if self._has_dropped_weights else (0, [])
        if not count:
            return None
        return (
            "A sleep at level 2 dropped the weights, and update_weights has yet to bring "
            f"{count} of their tensors, such as {', '.join(names)}."
        )

    def check_awake(self) -> None:
        if obstacle := self.obstacle:
            raise ValueError(obstacle)


def check_level(level: int) -> None:
    if isinstance(level, bool) or level not in (1, 2):
        raise ValueError(f"level must be 1, which keeps the weights, or 2; got {level!r}.")


def _uninterrupted(call: Callable[[], None]) -> None:
    """Makes a call on another thread, where Ctrl-C cannot stop it halfway."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call).result()
