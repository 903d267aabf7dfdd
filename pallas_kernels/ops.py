"""Defines the table of ops that a model calls.

All inexact arithmetic happens inside an op, and every op gives a row the same bits whatever else
is in its batch. The dtype of the activations sets the rounding: bfloat16 rounds as the publisher
does, float32 rounds nothing. The defaults are the reference ops, which define each op. An
op's kernel is the function of the same name in `gpu.py`, `tpu.py` or `cpu.py`, beside it.

A fused op takes the table as its first argument. Its default composes the table's smaller ops, and
its kernel gives the bits of theirs.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, TypeVar

from jax import Array

from pallas_kernels.attention.reference import attention
from pallas_kernels.block_scores.reference import block_scores
from pallas_kernels.compress.reference import compress
from pallas_kernels.cutoff.reference import cutoff
from pallas_kernels.dense_attention.reference import dense_attention, plan_attention
from pallas_kernels.engram.reference import add_engram
from pallas_kernels.experts.reference import add_expert_outputs, expert_outputs, experts
from pallas_kernels.formats.activations import Operand
from pallas_kernels.grouped_linear.reference import grouped_linear
from pallas_kernels.heads.reference import prepare_heads, store_heads
from pallas_kernels.hyper_connection import reference as hyper_connection
from pallas_kernels.index_scores.reference import index_scores
from pallas_kernels.linear.reference import linear
from pallas_kernels.low_rank.reference import add_low_rank
from pallas_kernels.norm.reference import add_and_norm, layer_norm, norm_for_linears, rms_norm
from pallas_kernels.rotary.reference import rotate_heads
from pallas_kernels.rotary_attention.reference import rotary_attention
from pallas_kernels.router.reference import route
from pallas_kernels.send_rows.reference import send_rows
from pallas_kernels.store.reference import pack_queries, store_rows
from pallas_kernels.swiglu.reference import swiglu
from pallas_kernels.top_k.reference import top_k

Platform = Literal["cpu", "gpu", "tpu"]
Limit = Container[int] | Callable[[Any], bool]  # the values that a size may have, or a test of one
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


@dataclass(frozen=True)
class Ops:
    """Holds one implementation of each op. A backend replaces references with its kernels."""

    add_and_norm: Callable[..., tuple[Array, Array]] = add_and_norm
    add_engram: Callable[..., Array] = add_engram
    add_expert_outputs: Callable[..., Array] = add_expert_outputs
    add_low_rank: Callable[..., Array] = add_low_rank
    attention: Callable[..., Array] = attention
    block_scores: Callable[..., Array] = block_scores
    compress: Callable[..., tuple[Array, Array]] = compress
    cutoff: Callable[..., Array] = cutoff
    dense_attention: Callable[..., Array] = dense_attention
    expert_outputs: Callable[..., tuple[Array, Array]] = expert_outputs
    experts: Callable[..., Array] = experts
    grouped_linear: Callable[..., Array] = grouped_linear
    index_scores: Callable[..., Array] = index_scores
    layer_norm: Callable[..., Array] = layer_norm
    linear: Callable[..., Array] = linear
    norm_for_linears: Callable[..., Operand] = norm_for_linears
    pack_queries: Callable[..., Array] = pack_queries
    pass_streams: Callable[..., tuple[Array, Operand, Array | None]] = hyper_connection.pass_streams
    plan_attention: Callable[..., Any] = plan_attention
    prepare_heads: Callable[..., tuple[Array, Array]] = prepare_heads
    read_streams: Callable[..., tuple[Array, Array | None]] = hyper_connection.read_streams
    rms_norm: Callable[..., Array] = rms_norm
    rotary_attention: Callable[..., Array] = rotary_attention
    rotate_heads: Callable[..., Array] = rotate_heads
    route: Callable[..., tuple[Array, Array]] = route
    send_rows: Callable[..., Array] = send_rows
    store_heads: Callable[..., tuple[Array, Array]] = store_heads
    store_rows: Callable[..., Array] = store_rows
    sum_streams: Callable[..., Array] = hyper_connection.sum_streams
    swiglu: Callable[..., Operand] = swiglu
    top_k: Callable[..., Array] = top_k
    weigh_streams: Callable[..., tuple[Array, Array]] = hyper_connection.weigh_streams
    write_and_sum_streams: Callable[..., tuple[Array, Operand]] = (
        hyper_connection.write_and_sum_streams
    )
    write_streams: Callable[..., Array] = hyper_connection.write_streams

    @property
    def kernels(self) -> dict[str, Any]:
        """Returns, by name, the ops that are not their reference."""
        return {name: op for name, op in vars(self).items() if op is not getattr(Ops, name)}


def all_kernels(platform: Platform) -> Ops:
    """Imports a platform's kernels, which take bfloat16 activations. Other ops stay references."""
    homes = {name: op.__module__.replace("reference", platform) for name, op in vars(Ops()).items()}
    return Ops(**{op: getattr(import_module(at), op) for op, at in homes.items() if find_spec(at)})


def supports(**limits: Limit) -> Callable[[Kernel], Kernel]:
    """Records, as a kernel's `limits`, which of a model's sizes it takes.

    The sizes are named in `dsv4_jax/backends/limits.py`. Matrix products check each weight instead.
    """

    def record(kernel: Kernel) -> Kernel:
        vars(kernel)["limits"] = limits
        return kernel

    return record


def multiples(of: int, up_to: int = 2**31) -> range:
    return range(of, up_to + 1, of)
