"""Defines the expert bank in plain JAX.

Of each layer's E experts, `resident` have a slot on the device and `offloaded` a row in host
memory. No expert is held twice, since V4-Flash's would not fit the host: one that is missed swaps
places with the layer's least recently used. When a step needs every resident expert itself, its
further misses visit a staging buffer instead. Only bytes move, so no result depends on any of this.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.formats.weights import Grouped, Index

Matrices = tuple[Grouped, Grouped]  # the joined gate and up projections, and the down projection

STAGING_BUFFERS = 2  # so that one layer's experts can arrive while the layer before is computed
OLDEST = 2**30  # ages stop here, and so never overflow


class Moves(NamedTuple):
    """Lists the experts to bring to the device. One that takes a resident's slot evicts it."""

    used: Array  # [1] int32: how many of the entries below are in use
    rows: Array  # [offloaded] int32: in the layer's host memory
    slots: Array  # [offloaded] int32


class ExpertBank(struct.PyTreeNode):
    """Holds one device's routed experts. It is part of the step's state, updated in place."""

    slots: Matrices  # [1, layers * resident + STAGING_BUFFERS * offloaded, ...]
    host: Any  # `Matrices` [layers, offloaded, ...]
    # [layers, E] int32, each expert's location, a permutation for each layer: below `resident`,
    # its number among the layer's slots. From there on, `resident` plus its row on the host.
    expert_map: Array
    ages: Array  # [layers, E] int32: the fetches since each was last needed
    counts: Array  # [1, 2] int32: needed experts that were resident, and that were not
    offloaded: int = struct.field(pytree_node=False)
    streaming: bool = struct.field(pytree_node=False, default=False)
    # Its reader cannot hand back a changed bank, and so uses `copy_layer` in place of `gather`.
    read_only: bool = struct.field(pytree_node=False, default=False)

    @property
    def layers(self) -> int:
        return len(self.expert_map)

    @property
    def experts(self) -> int:
        return self.expert_map.shape[1]

    @property
    def resident(self) -> int:
        return self.experts - self.offloaded

    def slot_of(self, layer: Any, location: Any) -> Any:
        """Returns the slot of a location in `expert_map`: a staging slot, if it is on the host."""
        staging = self.layers * self.resident + (layer % STAGING_BUFFERS) * self.offloaded
        is_offloaded = location >= self.resident
        first_resident = layer * self.resident
        return location + first_resident + is_offloaded * (staging - self.resident - first_resident)

    def gather(self, chosen: Array, layer: Index) -> tuple[Self, Array]:
        """Brings the experts in `chosen` [T, k] to the device, and returns each one's slot [E]."""
        if not self.streaming:
            bank, moves, slots = self.assign(chosen, layer)
            return bank.move(moves, layer), slots
        locations = self.expert_map[layer]
        bank = self._count(self._needed(chosen), locations).await_layer(chosen, layer)
        return bank, self.slot_of(layer, locations)

    def copy_layer(self, layer: Index) -> Matrices:
        """Returns a copy [1, E, ...] of a layer's experts in order, and leaves the bank alone."""
        locations = self.expert_map[layer]
        copy = jax.tree.map(lambda x: x[:, self.slot_of(layer, locations)], self.slots)
        return self.read_host(copy, jnp.argsort(locations)[self.resident :], layer)

    def read_host(self, target: Matrices, slots: Array, layer: Index) -> Matrices:
        """Copies each of the layer's rows of host memory to its place in `slots` [offloaded]."""
        return jax.tree.map(lambda x, host: x.at[0, slots].set(host[layer]), target, self.host)

    def start_streaming(self, layers: range) -> Self:
        """Makes `gather` stage whole layers and leave the cache alone, until `stop_streaming`.

        `gather` must then be called for exactly `layers`, in order.
        """
        return self.replace(streaming=True)

    def stop_streaming(self) -> Self:
        return self.replace(streaming=False)

    def await_layer(self, chosen: Array, layer: Index) -> Self:
        """Ensures that the layer's offloaded experts are all staged once `chosen` is known."""

        def stage(slots: Array, host: Array) -> Array:
            first = self.slot_of(layer, self.resident)
            return lax.dynamic_update_slice_in_dim(slots, host[layer][None], first, axis=1)

        return self.replace(slots=jax.tree.map(stage, self.slots, self.host))

    def assign(self, chosen: Array, layer: Index) -> tuple[Self, Moves, Array]:
        """Gives every miss a slot in the table. Returns the moves to make, and all slots [E].

        Misses are served in order of expert id. Victims are taken oldest first, then by id.
        """
        locations, ages, needed = self.expert_map[layer], self.ages[layer], self._needed(chosen)
        missed, spare = needed & (locations >= self.resident), ~needed & (locations < self.resident)
        misses = jnp.argsort(~missed)[: self.offloaded]
        victims = jnp.argsort(jnp.where(spare, -ages, 1))[: self.offloaded]
        swaps = missed[misses] & spare[victims]
        sources = jnp.concatenate([misses, victims])
        targets = jnp.where(jnp.tile(swaps, 2), jnp.concatenate([victims, misses]), len(locations))
        moved = locations.at[targets].set(locations[sources], mode="drop")
        slots = self.slot_of(layer, moved)
        bank = self._count(needed, locations).replace(
            expert_map=self.expert_map.at[layer].set(moved),
            ages=self.ages.at[layer].set(jnp.where(needed, 0, jnp.minimum(ages + 1, OLDEST))),
        )
        used, rows = missed.sum()[None], locations[misses] - self.resident
        return bank, Moves(used, rows, slots[misses]), slots

    def move(self, moves: Moves, layer: Index) -> Self:
        """Copies the experts' weights, as `assign` has decided."""

        def move_one(i: Array, bank: Self) -> Self:
            row, slot = moves.rows[i], moves.slots[i]
            swaps = slot < self.layers * self.resident

            def fetch(slots: Array, host: Array) -> Array:
                return slots.at[0, slot].set(host[layer, row])

            def evict(slots: Array, host: Array) -> Array:
                return host.at[layer, row].set(jnp.where(swaps, slots[0, slot], host[layer, row]))

            slots, host = (jax.tree.map(copy, bank.slots, bank.host) for copy in (fetch, evict))
            return bank.replace(slots=slots, host=host)

        return lax.fori_loop(0, moves.used[0], move_one, self)

    def _needed(self, chosen: Array) -> Array:
        return (chosen.reshape(-1, 1) == jnp.arange(self.experts)).any(0)

    def _count(self, needed: Array, locations: Array) -> Self:
        hits = (needed & (locations < self.resident)).sum()
        return self.replace(counts=self.counts + jnp.stack([hits, needed.sum() - hits]))
