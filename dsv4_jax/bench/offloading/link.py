"""Times the three ways in which experts cross the link between the host and the GPU."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.checkpoint.expert_store import ExpertStore
from pallas_kernels.expert_bank.reference import ExpertBank, Moves

MISSES = 6  # in each layer: the most that one token of V4-Flash can have
PASSES = 2  # through the layers. An even number of swaps leaves every expert where it was


class Link(NamedTuple):
    """Holds the speeds towards the GPU, in bytes a second."""

    fetch: float  # the kernel that serves a miss, which sends as much back at the same time
    one_way: float  # the same kernel, when it evicts nothing
    stream: float  # the copy engine


def measure(store: ExpertStore) -> Link:
    """Measures the link by moving an idle engine's own experts, on one device."""
    bank = store.bank
    misses, layers = min(MISSES, bank.offloaded, bank.resident), len(bank.places)
    expert_bytes = sum(x.nbytes // x.shape[1] for x in jax.tree.leaves(bank.slots))

    def speed(experts: int, run: Callable[[ExpertBank], ExpertBank]) -> float:
        program, seconds = jax.jit(run, donate_argnums=0), 0.0
        for _ in range(PASSES):  # the first also compiles
            start = time.perf_counter()
            store.bank = jax.block_until_ready(program(store.bank))
            seconds = time.perf_counter() - start
        return layers * experts * expert_bytes / seconds

    return Link(
        fetch=speed(misses, partial(_fetch, misses, 0)),
        one_way=speed(misses, partial(_fetch, misses, bank.resident)),
        stream=speed(bank.offloaded, _stream),
    )


def _fetch(misses: int, first_place: int, bank: ExpertBank) -> ExpertBank:
    def fetch(layer: Array, bank: ExpertBank) -> ExpertBank:
        rows = jnp.arange(bank.offloaded)
        moves = Moves(jnp.array([misses]), rows, bank.slot_of(layer, first_place + rows))
        return bank.move(moves, layer)

    return lax.fori_loop(0, len(bank.places), fetch, bank)


def _stream(bank: ExpertBank) -> ExpertBank:
    def stage(layer: Array, bank: ExpertBank) -> ExpertBank:
        return bank.await_layer(layer, layer)

    layers = len(bank.places)
    return lax.fori_loop(0, layers, stage, bank.start_streaming(range(layers))).stop_streaming()
