"""Keeps the adapters that steps use in slots on the devices."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from dsv4_jax.checkpoint.adapters.adapter import (
    Adapter,
    abstract_adapters,
    check_adapter,
    pack_adapter,
)
from dsv4_jax.checkpoint.loading.shards import abstract_on
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Adapters, Params
from dsv4_jax.parallel.sharding import REPLICATED


@dataclass(frozen=True, eq=False, repr=False)
class PackedAdapter:
    """Holds an adapter on the host, ready to be copied into a slot."""

    leaves: dict[str, list[np.ndarray]]  # of `Adapters.factors`, by sublayer
    digest: bytes  # of its contents, whatever its name
    made_for: tuple[ModelConfig, int]  # the model, and `max_lora_rank`

    @classmethod
    def of(cls, config: ModelConfig, adapter: Adapter, max_rank: int) -> Self:
        """Checks and packs an adapter, and raises ValueError if it is bad."""
        check_adapter(config, adapter, max_rank)
        adapter = jax.device_get(adapter)
        for module, scale in adapter.scales.items():
            a, b = adapter.factors[module]
            with np.errstate(all="ignore"):
                if not (np.isfinite(a).all() and np.isfinite(b * np.float32(scale)).all()):
                    raise ValueError(f"The adapter of {module} holds NaN or infinity.")
        factors, digest = pack_adapter(config, adapter, max_rank, np).factors, hashlib.sha256()
        for leaf in jax.tree.leaves(factors):
            digest.update(np.ascontiguousarray(leaf).data)
        leaves = {sublayer: jax.tree.leaves(stacks) for sublayer, stacks in factors.items()}
        return cls(leaves, digest.digest(), (config, max_rank))


class SlotTable:
    """Knows which adapter each slot holds. A new one replaces the least recently used."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held: dict[bytes, int] = {}  # by digest, the least recently used first

    def place(
        self, adapters: Iterable[PackedAdapter], write: Callable[[int, PackedAdapter], object]
    ) -> dict[bytes, int]:
        """Writes those of a step's adapters that no slot holds, and returns the slots by digest."""
        wanted, held = {adapter.digest: adapter for adapter in adapters}, self._held
        if len(wanted) > self._slots:
            raise IndexError(f"A step has {len(wanted)} adapters, and {self._slots} slots.")
        for digest in wanted.keys() & held.keys():
            held[digest] = held.pop(digest)
        for digest in [digest for digest in wanted if digest not in held]:
            slot = held.pop(next(iter(held))) if len(held) == self._slots else len(held)
            write(slot, wanted[digest])
            held[digest] = slot
        return held

    def clear(self) -> None:
        self._held.clear()


def adapters_beside(model: Model, params: Params) -> Adapters | None:
    """Returns abstract stacks, each whole on every device that holds its sublayer."""
    if not model.adapter_room:
        return None
    factors = abstract_adapters(model.config, model.adapter_room).factors

    def placed(sublayer: str) -> Any:
        mesh = jax.tree.leaves(getattr(params, sublayer))[0].sharding.mesh
        return abstract_on(NamedSharding(mesh, REPLICATED), factors[sublayer])

    return Adapters({sublayer: placed(sublayer) for sublayer in factors})


class AdapterSlots:
    """Holds the stacks on one process's devices, and writes a slot in place."""

    stacks: Adapters  # set by `allocate`

    def __init__(self, shapes: Adapters) -> None:
        self._makers, self._writers = {}, {}
        for sublayer, like in shapes.factors.items():
            jit = partial(jax.jit, out_shardings=jax.tree.leaves(like)[0].sharding)
            self._makers[sublayer] = jit(partial(_zeros, like))
            self._writers[sublayer] = jit(_write, donate_argnums=0)

    def allocate(self) -> None:
        """Makes blank stacks, and writes a slot so that no later write has to compile."""
        self.stacks = Adapters({sublayer: make() for sublayer, make in self._makers.items()})
        factors = self.stacks.factors
        blank = jax.tree.map(lambda x: np.zeros((len(x), 1, *x.shape[2:]), x.dtype), factors)
        self.write(0, {sublayer: jax.tree.leaves(one) for sublayer, one in blank.items()})

    def free(self) -> None:
        self.stacks = Adapters({})

    def recover(self) -> None:
        """Makes new stacks, if a failure fell between donating the old ones and their return."""
        if any(x.is_deleted() for x in jax.tree.leaves(self.stacks)):
            self.free()
            self.allocate()

    def write(self, slot: int, leaves: dict[str, list[np.ndarray]]) -> None:
        stacks = self.stacks.factors.items()
        self.stacks = Adapters({x: self._writers[x](old, slot, leaves[x]) for x, old in stacks})


def _zeros(like: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)


def _write(stacks: Any, slot: jax.Array, leaves: list[jax.Array]) -> Any:
    new = jax.tree.unflatten(jax.tree.structure(stacks), leaves)
    return jax.tree.map(lambda stack, one: stack.at[:, slot].set(one[:, 0]), stacks, new)
