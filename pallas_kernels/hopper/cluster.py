"""Sums over the blocks of a cluster, which write into one another's shared memory."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import fold, sync_block
from pallas_kernels.hopper.thread import WARP, Ref, Scalar

PEERS = 8  # the most blocks that every Hopper GPU puts in a cluster


def own_peer() -> Array:
    return lax.axis_index("peer")


class Sums(NamedTuple):
    """Scratch for one use: a table of sums, of which each warp of each block has a part."""

    by_warp: Ref  # [warp, row, column], padded so that four rows two apart share no bank
    by_block: Ref  # [row, shared column, peer]
    barrier: Ref  # counts the bytes that have reached `by_block`

    @classmethod
    def scratch(cls, warps: int, rows: int, shared: int) -> Any:
        """Of up to 32 columns, the first `shared` are summed over the cluster."""
        return cls(
            plgpu.SMEM((warps, rows, WARP + 4), jnp.float32),
            plgpu.SMEM((rows, shared, PEERS), jnp.float32),
            plgpu.SMEM((2,), jnp.uint32),
        )

    def put(self, row: Scalar, column: Scalar, value: Array, when: Array | bool = True) -> None:
        """This warp's part of a sum."""
        thread.store(self.by_warp, thread.index() >> 5, row, column, value=value, when=when)

    def of_block(self) -> Iterator[tuple[Array, Array, Array, Array]]:
        """This thread's rows and columns, whether they exist, and the block's sums there."""
        (warps, rows, _), (warp, lane) = self.by_warp.shape, thread.divide(thread.index(), WARP)
        sync_block()
        for first in range(0, rows, warps):
            row = jnp.minimum(first + warp, rows - 1)
            parts = [thread.read(self.by_warp, each, row, lane) for each in range(warps)]
            yield row, lane, first + warp < rows, fold(parts)

    def send(self, row: Array, column: Array, real: Array, value: Array) -> None:
        """Gives every block one of the sums `of_block`, if its column is shared."""
        shared, barrier = self.by_block.shape[1], thread.shared_address(self.barrier)
        place = (row * shared + column) * PEERS + own_peer()
        address = thread.shared_address(self.by_block) + 4 * place

        @pl.when(real & (column < shared))
        def _() -> None:
            for peer in range(PEERS):
                code = f"""{{ .reg .b32 to, counter;
                    mapa.shared::cluster.u32 to, $0, {peer};
                    mapa.shared::cluster.u32 counter, $1, {peer};
                    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32
                        [to], $2, [counter]; }}"""
                thread.ptx(code, address, barrier, value)

    def wait(self) -> None:
        """Until all have sent. Every block must: none may end while another writes to it."""
        code = """{ .reg .pred done;
            WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], 0;
            @!done bra WAIT; }"""
        thread.ptx(code, thread.shared_address(self.barrier))

    def total(self, row: Scalar, column: Scalar) -> Array:
        return fold(thread.read_run(self.by_block, row, column, 0, n=PEERS))


def prepare(tables: Sequence[Sums]) -> None:
    """Comes first in a kernel. `await_peers` must follow, before the first `send`."""

    @pl.when(thread.index() == 0)
    def _() -> None:
        for sums in tables:
            code = f"""mbarrier.init.shared::cta.b64 [$0], 1;
                mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {4 * sums.by_block.size};"""
            thread.ptx(code, thread.shared_address(sums.barrier))

    thread.ptx("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;")


def await_peers() -> None:
    thread.ptx("barrier.cluster.wait;")
