"""Passes stages of shared memory from `matmul`'s producer to its consumers, and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.thread import Ref


class Ring(NamedTuple):
    """Steps through the stages of one output tile. Each method takes them all, in order."""

    full: Ref  # a barrier for each slot, on which its copies arrive
    empty: Ref  # likewise, on which its consumers arrive
    slots: int
    depth: int  # steps in a stage
    stages: int  # of each output tile
    tiles_done: Array  # by this block

    def fill(self, fetch: Callable[[Array, Array, Ref], None]) -> None:
        """Waits for each slot to be free, and calls `fetch(slot, first step, barrier)`."""

        def run(slot: Array, stage: Array, _: None) -> None:
            was_used = self.tiles_done * self.stages + stage >= self.slots
            pl.when(was_used)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
            fetch(slot, stage * self.depth, self.full.at[slot])

        self._loop(run, None)

    def for_each(self, body: Callable[[Array, Array, Any], Any], first: Any) -> Any:
        """Waits for each stage, calls `body(slot, first step, carry)`, and frees the stage."""

        def run(slot: Array, stage: Array, carry: Any) -> Any:
            plgpu.barrier_wait(self.full.at[slot])
            carry = body(slot, stage * self.depth, carry)
            plgpu.barrier_arrive(self.empty.at[slot])
            return carry

        return self._loop(run, first)

    def looking_ahead(
        self, body: Callable[[Array, Callable[[], Array], Any], Any], begin: Callable[[Array], Any]
    ) -> Any:
        """Does as `for_each`, but lets `body(slot, await_next, carry)` read from the next stage.

        It must call `await_next` once, which returns that stage's slot. After the last stage, the
        slot holds anything. `begin(slot)` makes the first carry from the first stage.
        """

        def run(slot: Array, stage: Array, carry: Any) -> Any:
            def await_next() -> Array:
                following = self._after(slot)
                exists = pl.when(stage < self.stages - 1)
                exists(lambda: plgpu.barrier_wait(self.full.at[following]))
                return following

            carry = body(slot, await_next, carry)
            plgpu.barrier_arrive(self.empty.at[slot])
            return carry

        first_slot = self._first_slot()
        plgpu.barrier_wait(self.full.at[first_slot])
        return self._loop(run, begin(first_slot))

    def _first_slot(self) -> Array:
        return thread.divide(self.tiles_done * self.stages, self.slots)[1]

    def _after(self, slot: Array) -> Array:
        return jnp.where(slot == self.slots - 1, 0, slot + 1)

    def _loop(self, body: Callable[[Array, Array, Any], Any], first: Any) -> Any:
        def run(stage: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            slot, state = carry
            return self._after(slot), body(slot, stage, state)

        return lax.fori_loop(0, self.stages, run, (self._first_slot(), first))[1]
