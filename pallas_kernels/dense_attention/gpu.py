"""Computes attention over whole contexts of bfloat16 rows, with the same bits in any batch.

`gpu_plan` divides the work, `gpu_grouped` and `gpu_latent` attend, and `gpu_segments` merges.
"""

import jax
from jax import Array

from pallas_kernels.dense_attention import gpu_grouped, gpu_latent
from pallas_kernels.dense_attention.gpu_plan import Plan
from pallas_kernels.dense_attention.gpu_segments import merge_parts
from pallas_kernels.dense_attention.gpu_tiles import Cache
from pallas_kernels.dense_attention.reference import Heads
from pallas_kernels.formats.rows import Bf16Rows, PagedRows
from pallas_kernels.ops import Limit, supports

# Both ops have the same limits, since neither works with the other's reference.
SIZES: dict[str, Limit] = {
    "grouped_head_size": [64, 128],
    "dense_latent_shape": lambda rank_and_rotary: rank_and_rotary == (512, 64),
    "dense_row_format": lambda row_format: isinstance(row_format, Bf16Rows),
}


@supports(**SIZES)
@jax.jit(static_argnames="heads")
def plan_attention(slot: Array, count: Array, *, heads: Heads) -> Plan:
    """Lists the items of work of a step, for every layer's `dense_attention`."""
    return Plan.of(slot, count, heads)


@supports(**SIZES)
@jax.jit(static_argnames="scale")
def dense_attention(queries: Array, plan: Plan, rows: PagedRows, *, scale: float) -> Array:
    """Attends with queries [T, H, d] as planned, and returns [T, H, value channels]."""
    heads = plan.shape.heads
    heads.check(queries, rows)
    attend = gpu_latent.attend if heads.rank else gpu_grouped.attend
    results = attend(queries, plan, Cache.of(rows), scale)
    return results[0] if plan.shape.parts == 1 else merge_parts(plan, *results)
