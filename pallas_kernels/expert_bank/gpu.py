"""Implements the expert bank on a Hopper GPU, which serves its misses from pinned host memory.

One block, with a thread for each expert, rewrites the table of slots. A second kernel moves the
weights over the link to the host, both ways at once. The CPU takes no part. XLA is given only the
addresses of the host's arrays: it would count the arrays themselves against the device's memory.
"""

import math
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.expert_bank import gpu_streaming
from pallas_kernels.expert_bank.reference import OLDEST, ExpertBank, Matrices, Moves
from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import block_prefix, fold, sync_block
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Scalar

MOST_EXPERTS = 1024  # of a layer, for `assign`: each has a thread of one block
# Together these keep the link full. More blocks would slow the usual case, with nothing to move.
BLOCKS, LOADS_IN_FLIGHT = 32, 4


class PinnedExpertBank(ExpertBank):
    """Reaches the host's arrays by address: `host` is uint32 [arrays, 2], low word first."""

    def start_streaming(self, layers: range) -> Self:
        slots = gpu_streaming.start(self, layers)
        return self.replace(slots=slots, streaming=True)

    def await_layer(self, chosen: Array, layer: Index) -> Self:
        return self.replace(slots=gpu_streaming.await_layer(self.slots, chosen))

    def assign(self, chosen: Array, layer: Index) -> tuple[Self, Moves, Array]:
        if self.experts > MOST_EXPERTS:
            return super().assign(chosen, layer)
        return _assign(self, chosen, layer)

    def move(self, moves: Moves, layer: Index) -> Self:
        return _move(self, moves, layer)

    def read_host(self, target: Matrices, slots: Array, layer: Index) -> Matrices:
        # A bank with no resident expert has none to evict, so its moves only read the host.
        staging = self.replace(slots=target, expert_map=self.expert_map[:, : self.offloaded])
        moves = Moves(jnp.array([self.offloaded]), jnp.arange(self.offloaded), slots)
        return _move(staging, moves, layer).slots


@jax.jit
def _assign(bank: ExpertBank, chosen: Array, layer: Index) -> tuple[ExpertBank, Moves, Array]:
    experts, resident = bank.experts, bank.resident
    groups = -(-experts // GROUP)
    threads = groups * GROUP
    locations, ages, counts = map(jax.new_ref, (bank.expert_map, bank.ages, bank.counts))

    def kernel(_: Array, chosen: Ref, layer: Ref, *refs: Ref) -> None:
        slots, used, rows, targets, flags, keys, vacated, freed, sums = refs
        tid, layer = thread.index(), thread.read(layer, 0)
        real = tid < experts
        location, age = (thread.read(table, layer, tid, when=real) for table in (locations, ages))
        counted = thread.read(counts, 0, tid, when=tid < 2)
        thread.store(flags, tid, value=jnp.int32(0))
        sync_block()

        @pl.loop(tid, chosen.shape[0], step=threads)
        def _flag(pair: Array) -> None:
            expert = thread.read(chosen, pair)
            thread.store(flags, expert, value=jnp.int32(1), when=expert >= 0)

        sync_block()
        needed, is_resident = thread.read(flags, tid) != 0, real & (location < resident)
        missed, key = needed & ~is_resident, jnp.where(is_resident & ~needed, age, -1)
        thread.store(keys, tid, value=key)
        # One scan counts both: misses in the low half, hits in the high.
        both = jnp.int32(missed) + (jnp.int32(needed & is_resident) << 16)
        before, total = block_prefix(both, sums, threads)
        order, misses, hits = before & 0xFFFF, total & 0xFFFF, total >> 16

        def count_older(quad: Array, rank: Array) -> Array:
            others = enumerate(thread.read_run(keys, 4 * quad, n=4))
            ahead = [(other > key) | ((other == key) & (4 * quad + i < tid)) for i, other in others]
            return rank + fold([jnp.int32(is_ahead) for is_ahead in ahead])

        rank = lax.fori_loop(0, jnp.where(misses > 0, threads // 4, 0), count_older, jnp.int32(0))
        evicted, admitted = (key >= 0) & (rank < misses), missed & (order < resident - hits)
        thread.store(freed, rank, value=location, when=evicted)
        thread.store(vacated, order, value=location, when=missed)
        sync_block()

        moved = jnp.where(admitted, thread.read(freed, order, when=admitted), location)
        moved = jnp.where(evicted, thread.read(vacated, rank, when=evicted), moved)
        slot = bank.slot_of(layer, moved)
        thread.store(slots, tid, value=slot, when=real)
        thread.store(rows, order, value=location - resident, when=missed)
        thread.store(targets, order, value=slot, when=missed)
        thread.store(used, 0, value=misses, when=tid == 0)
        thread.store(locations, layer, tid, value=moved, when=real)
        older = jnp.minimum(age + 1, OLDEST)
        thread.store(ages, layer, tid, value=jnp.where(needed, 0, older), when=real)
        counted += jnp.where(tid == 0, hits, misses)
        thread.store(counts, 0, tid, value=counted, when=tid < 2)

    sizes = experts, 1, bank.offloaded, bank.offloaded
    slots, *moves = launch(
        "assign_slots",
        kernel,
        chosen.ravel(),
        scalar(layer),
        grid=(1,),
        groups=groups,
        out=[like((size,), jnp.int32) for size in sizes],
        scratch=[plgpu.SMEM((size,), jnp.int32) for size in (*[threads] * 4, WARP)],
    )
    tables = {"expert_map": locations, "ages": ages, "counts": counts}
    return bank.replace(**jax.tree.map(jax.freeze, tables)), Moves(*moves), slots


@jax.jit
def _move(bank: ExpertBank, moves: Moves, layer: Index) -> ExpertBank:
    arrays, tree = jax.tree.flatten(bank.slots)
    refs = [jax.new_ref(array) for array in arrays]

    def kernel(block: Array, addresses: Ref, moves: Moves, layer: Ref) -> None:
        @pl.loop(0, thread.read(moves.used, 0))
        def _(move: Array) -> None:
            row = thread.read(layer, 0) * bank.offloaded + thread.read(moves.rows, move)
            slot = thread.read(moves.slots, move)
            swaps = slot < bank.layers * bank.resident
            for number, ref in enumerate(refs):
                address = thread.read_run(addresses, number, 0, n=2)
                _exchange(block, ref, slot, address, row, swaps)

    launch("move_experts", kernel, bank.host, moves, scalar(layer), grid=(BLOCKS,))
    return bank.replace(slots=jax.tree.unflatten(tree, map(jax.freeze, refs)))


def _exchange(
    block: Array, slots: Ref, slot: Array, address: list[Array], row: Array, swaps: Array
) -> None:
    """Copies this block's share of a host row into a slot and, if `swaps`, the slot into the row.

    A thread reads a word on both sides before it writes either, so no buffer is needed.
    """
    words = math.prod(slots.shape[2:])
    run = math.gcd(words, 4)  # the words that a thread moves at once
    start: tuple[Scalar, ...] = 0, slot, *[0] * (len(slots.shape) - 3)
    step = BLOCKS * LOADS_IN_FLIGHT * GROUP * run
    on_host = partial(_access_host, address, row, words)

    @pl.loop(block * LOADS_IN_FLIGHT * GROUP * run, words, step=step)
    def _(first: Array) -> None:
        offsets = [first + (i * GROUP + thread.index()) * run for i in range(LOADS_IN_FLIGHT)]
        incoming = [on_host(offset, offset < words, run) for offset in offsets]
        outgoing = [thread.read_run(slots, *start, at, n=run, when=at < words) for at in offsets]
        for offset, new, old in zip(offsets, incoming, outgoing, strict=True):
            thread.store(slots, *start, offset, value=thread.join(new), when=offset < words)
            on_host(offset, swaps & (offset < words), run, old)


def _access_host(
    address: list[Array],
    row: Array,
    words: int,  # of a row
    offset: Array,
    when: Array,
    run: int,
    stored: list[Array] | None = None,
) -> list[Array]:
    """Loads `run` words of a row of host memory, or stores the given ones there."""
    # PTX numbers a load's results before its operands. A store's values come first too.
    values = "{" + ", ".join(f"${i}" for i in range(run)) + "}"
    low, high, row_index, word, wanted = (f"${run + i}" for i in range(5))
    kind = "global.b32" if run == 1 else f"global.v{run}.b32"
    access = f"st.{kind} [at], {values}" if stored else f"ld.{kind} {values}, [at]"
    code = f"""{{ .reg .b64 at;  .reg .pred wanted;  mov.b64 at, {{{low}, {high}}};
        mad.wide.u32 at, {row_index}, {4 * words}, at;  mad.wide.u32 at, {word}, 4, at;
        setp.ne.b32 wanted, {wanted}, 0;  @wanted {access}; }}"""
    operands = *(stored or ()), *address, row, offset, jnp.int32(when)
    return thread.ptx(code, *operands, returns=() if stored else [jnp.uint32] * run)
