"""Times the three ways in which experts cross the link between the host and the GPU."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.bench.results import Result
from dsv4_jax.llm import LLM
from dsv4_jax.runtime.runner import worker_of
from pallas_kernels.expert_bank.reference import ExpertBank, Moves

MISSES = 6  # in each layer: the most that one token of V4-Flash can have
PASSES = 2  # through the layers. An even number of swaps leaves every expert where it was
FETCH, STREAM = "link: the swap kernel", "link: the copy engine"


def measure(llm: LLM) -> Iterator[Result]:
    """Measures the speeds towards the GPU, by moving an idle engine's own experts on one device.

    The swap kernel serves a miss. Unless it evicts nothing, it sends as much back at the same time.
    """
    store = worker_of(llm.engine.runner).experts
    assert store
    bank = store.bank
    misses, layers = min(MISSES, bank.offloaded, bank.resident), bank.layers
    expert_bytes = sum(x.nbytes // x.shape[1] for x in jax.tree.leaves(bank.slots))

    def speed(name: str, experts: int, run: Callable[[ExpertBank], ExpertBank]) -> Result:
        program, seconds = jax.jit(run, donate_argnums=0), 0.0
        for _ in range(PASSES):  # the first also compiles
            start = time.perf_counter()
            store.bank = jax.block_until_ready(program(store.bank))
            seconds = time.perf_counter() - start
        return Result(name, layers * experts * expert_bytes / seconds * 1e-9, "GB/s")

    yield speed(FETCH, misses, partial(_fetch, misses, 0))
    yield speed(f"{FETCH}, with no write-back", misses, partial(_fetch, misses, bank.resident))
    yield speed(STREAM, bank.offloaded, _stream)


def _fetch(misses: int, first_place: int, bank: ExpertBank) -> ExpertBank:
    def fetch(layer: Array, bank: ExpertBank) -> ExpertBank:
        rows = jnp.arange(bank.offloaded)
        moves = Moves(jnp.array([misses]), rows, bank.slot_of(layer, first_place + rows))
        return bank.move(moves, layer)

    return lax.fori_loop(0, bank.layers, fetch, bank)


def _stream(bank: ExpertBank) -> ExpertBank:
    bank = bank.start_streaming(range(bank.layers))
    bank = lax.fori_loop(0, bank.layers, lambda layer, it: it.await_layer(layer, layer), bank)
    return bank.stop_streaming()
