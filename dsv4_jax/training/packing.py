"""Describes what the trainer's two passes read: weights, and sequences that lie end to end."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import DTypeLike

from dsv4_jax.model.params import Params
from pallas_kernels.expert_bank.reference import ExpertBank
from pallas_kernels.formats.numbers import bf16_bits


class Weights(NamedTuple):
    """Holds packed weights, as an engine does."""

    params: Params
    bank: ExpertBank | None = None  # the routed experts, if they are offloaded. It is read-only


class Pack(struct.PyTreeNode):
    """Holds sequences end to end. Row t predicts the token of row t + 1."""

    token: Array  # [T] int32
    position: Array  # [T] int32: 0 wherever a sequence starts
    engram_rows: Array | None  # uint32 [T, *Engram.shape]
    longest: int = struct.field(pytree_node=False)  # no sequence has more tokens
    sequences: int = struct.field(pytree_node=False)  # there are no more than this

    @property
    def following(self) -> Array:
        """Returns the token [T] that each row predicts."""
        return jnp.roll(self.token, -1)


class Record(NamedTuple):
    """Holds what the backward pass needs of the engine's forward pass, by layer."""

    hidden_states: list[Array]  # [T, streams, D]: each layer's output, as `storable` gives it
    experts: dict[int, Array]  # [T, k]
    picks: dict[int, Array]  # [T, top_k], of the layers that have their own indexer


def storable(streams: Array, dtype: DTypeLike) -> Array:
    """Returns streams in `dtype`, with bfloat16 as its bits: a CPU would hold it in float32."""
    return bf16_bits(streams) if dtype == jnp.bfloat16 else streams


def positions(segment_ids: Array) -> Array:
    """Returns each token's position [B, T] in its sequence, which starts where the id changes."""
    column = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return column - lax.cummax(jnp.where(starts, column, 0), axis=1)
