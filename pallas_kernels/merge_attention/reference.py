import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.reference import NO_LOGIT
from pallas_kernels.formats.numbers import narrow, widen
from pallas_kernels.formats.weights import Index
from pallas_kernels.tiling import in_fixed_tiles


def weigh(parts: Sequence[Array], logs: Sequence[Array], sink: Array | None) -> Array:
    """Sums the parts by their shares of the whole softmax, in float32 and in the order given.

    The logs and the sink broadcast against the parts.
    """
    peak = functools.reduce(jnp.maximum, logs, jnp.float32(NO_LOGIT) if sink is None else sink)
    masses = [jnp.exp(log - peak) for log in logs]
    if sink is None:  # the largest part adds 1, so the clamp only affects queries with no rows
        total = jnp.maximum(functools.reduce(jnp.add, masses), 1)
    else:
        total = functools.reduce(jnp.add, masses, jnp.exp(sink - peak))
    return functools.reduce(jnp.add, (x * (m / total) for x, m in zip(parts, masses, strict=True)))


@jax.jit
def merge_attention(
    parts: Array,  # [S, T, H, d]: from `attention_part`
    logs: Array,  # [S, T, H] float32: from `attention_part`
    sinks: Array | None,  # [layers, H] float32
    layer: Index,
) -> Array:
    """Returns what `attention` would give over the rows of all S parts, [T, H, d]."""

    def rows(parts: list[Array], logs: list[Array]) -> Array:
        sink = None if sinks is None else sinks[layer][:, None]
        merged = weigh([*map(widen, parts)], [x[..., None] for x in logs], sink)
        return narrow(merged, parts[0].dtype)

    return in_fixed_tiles(rows, list(parts), list(logs))
