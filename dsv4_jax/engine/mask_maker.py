"""Makes the masks of a step's held chunks on other threads, while the device computes that step."""

from concurrent import futures
from functools import partial

import numpy as np
from absl import logging

from dsv4_jax.engine.masking import SLOW_SECONDS
from dsv4_jax.engine.request import Choice
from dsv4_jax.runtime.device import LaunchedStep
from dsv4_jax.text.workers import Task, Workers

POLL_SECONDS = 0.001  # between two looks at whether the device is still busy
GRACE_SECONDS = 0.003  # how long the device may then stand idle for a mask


class MaskMaker:
    """Makes masks in the background. Slow grammars run apart, so they never delay a quick one."""

    def __init__(self) -> None:
        self.pending: dict[Choice, Task[list[np.ndarray]]] = {}
        self._awaited: list[Task[list[np.ndarray]]] = []  # those that the step in flight waits for
        self._quick = Workers("dsv4-masks", size=4, spare=4)
        self._slow = Workers("dsv4-slow-masks", size=1, spare=1)

    def start(self, choice: Choice, drafts: list[int]) -> None:
        """Starts on the masks that follow a choice's output, and each of `drafts` after that."""
        assert choice.constraint
        workers = self._slow if choice.constraint.seconds > SLOW_SECONDS else self._quick
        make = partial(choice.constraint.next_masks, choice.sequence.output, drafts)
        self.pending[choice] = task = workers.submit(make, choice.request)
        if workers is self._quick:
            self._awaited.append(task)

    def collect(self, launched: LaunchedStep | None, unfinished: int) -> list[Choice]:
        """Gives choices the masks that are ready in time for `launched`.

        `unfinished` counts the engine's choices. One whose grammar has failed is finished with an
        error, and is returned.
        """
        if not self._awaited and len(self.pending) == unfinished:  # there is nobody to delay
            self._awaited = [*self.pending.values()]
        awaited, self._awaited = [task for task in self._awaited if not task.done()], []
        while awaited and launched and not launched.is_done():
            awaited = list(futures.wait(awaited, POLL_SECONDS).not_done)  # type: ignore[arg-type]
        futures.wait(awaited, GRACE_SECONDS)
        failed = []
        for choice in [choice for choice, task in self.pending.items() if task.done()]:
            if fault := (task := self.pending.pop(choice)).exception():
                logging.warning("Request %r failed in its grammar: %r", choice.request.id, fault)
                choice.constraint_error = str(fault) if isinstance(fault, ValueError) else None
                choice.finish("error")
                failed.append(choice)
            else:
                choice.inputs.masks, choice.sequence.awaits_mask = task.result(), False
        return failed

    def cancel(self, choice: Choice) -> None:
        if task := self.pending.pop(choice, None):
            task.cancel()
