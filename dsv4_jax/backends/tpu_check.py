"""Checks a TPU's kernels against their references before a model is served on them.

The kernels have been compiled and interpreted, but never run on hardware, so none is trusted.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.config.layers import Latent, ModelConfig
from dsv4_jax.model.model import Model
from pallas_kernels.attention.reference import RowList
from pallas_kernels.formats.tpu import arranged
from pallas_kernels.ops import Ops
from pallas_kernels.synthetic import Synthetic

# The largest relative root-mean-square error of a row. FP8 rounding explains up to a third of it.
TOLERANCE = 0.03

Trial = tuple[str, tuple[Any, ...], dict[str, Any]]  # an op, its operands and its options


def check_kernels(model: Model, device: jax.Device, host: jax.Device) -> None:
    """Runs each kernel on `device` and its reference on `host`. Raises unless they agree."""
    for op, operands, options in _trials(model, host):
        if op not in model.ops.kernels:
            continue
        with jax.default_device(host):
            expected = jax.jit(partial(getattr(Ops, op), **options))(*operands)
            operands = jax.jit(arranged)(operands)
        try:
            kernel = jax.jit(partial(getattr(model.ops, op), **options))
            got = jax.device_get(kernel(*jax.device_put(operands, device)))
        except Exception as error:  # the compiler's errors have no common type
            raise _refusal(op, device, "failed to run") from error
        if not all(map(_agrees, jax.tree.leaves(got), jax.tree.leaves(expected))):
            raise _refusal(op, device, "does not match its reference")


def _refusal(op: str, device: jax.Device, fault: str) -> RuntimeError:
    return RuntimeError(
        f"The TPU kernel of {op} {fault} on this {device.device_kind}, so the model will not be "
        'served with it. Pass kernels="xla" (--kernels xla) to run the reference ops instead.'
    )


def _agrees(got: np.ndarray, expected: jax.Array) -> bool:
    if got.dtype == np.int32:
        return np.array_equal(got, expected)
    got, wanted = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (got, expected))
    error, size = (np.linalg.norm(x, axis=1) for x in (got - wanted, wanted))
    return bool((error <= TOLERANCE * size).all())


def _trials(model: Model, host: jax.Device) -> list[Trial]:
    """Builds the test cases, with small operands in the model's own formats."""
    ops_and_options: list[tuple[str, dict[str, Any]]] = []

    def operands(seed: jax.Array) -> list[tuple[Any, ...]]:
        trials = [*_product_trials(model.config, Synthetic(seed))]
        if not all(layer.attends_densely for layer in model.config.layers):  # that has no kernel
            trials += _attention_trials(model, Synthetic(seed))
        ops_and_options.extend((op, options) for op, _, options in trials)
        return [arrays for _, arrays, _ in trials]

    with jax.default_device(host):
        drawn = jax.jit(operands)(0)
    pairs = zip(ops_and_options, drawn, strict=True)
    return [(op, arrays, options) for (op, options), arrays in pairs]


def _product_trials(config: ModelConfig, draw: Synthetic) -> Iterator[Trial]:
    release, width, rows = config.release, 512, 8
    x, block = draw.normal(rows, width), release.block[1]
    yield "linear", (x, draw.bf16_weight(2, width, width), 1), {}
    if release.dense == "fp8":
        yield "linear", (x, draw.fp8_weight(2, width, width, block=block), 1), {}
    bits = 16 if isinstance(config.attention, Latent) else 8
    weight = draw.tiled_weight(bits, 2, 2, width, width // 2, block=block)
    yield "grouped_linear", (x, weight, 1), {}
    bits, powers = {"bf16": 16, "fp8": 8}.get(release.experts, 4), release.experts != "nvfp4"
    stack = partial(draw.tiled_weight, bits, 2, 3, block=block, power_scales=powers)
    routed = x, draw.choices(rows, 2, 3), jnp.abs(draw.floats(rows, 2))
    yield "experts", (*routed, None, stack(256, width), stack(width, 128), 1), {"limit": 10.0}


def _attention_trials(model: Model, draw: Synthetic) -> Iterator[Trial]:
    config, formats, slot = model.config, model.config.formats, jnp.array([1, 1, 0])
    count, lists = jnp.array([130, 7, 40]), []
    if config.window:
        lists.append(RowList(draw.paged_rows(formats.window, 2, 2, PAGE_TOKENS), count % 9, count))
    for compression in config.compressions:
        page_rows = PAGE_TOKENS // compression.ratio
        pages = partial(draw.paged_rows, slots=2, pages=256 // page_rows, page_rows=page_rows)
        if not (selection := compression.selection):
            lists.append(RowList(pages(formats.entries), 0 * count, count))
            continue
        lists.append(RowList(pages(formats.entries), draw.distinct(3, 130, 256), count))
        queries = formats.keys.pack(draw.floats(3, selection.heads, selection.head_dim))
        index_operands = queries, draw.normal(3, selection.heads), pages(formats.keys), slot
        yield "index_scores", (*index_operands, jnp.full(3, 256)), {}
        if selection.candidates:
            size = selection.candidates.size
            blocks = draw.distinct(3, 128 // size, 256 // size)
            yield "index_scores", (*index_operands, jnp.full(3, 128), blocks), {"block_size": size}
    attention, heads = config.attention, config.attention.heads // model.layout.tensor
    queries = draw.normal(3, heads, attention.head_dim)
    values = attention.rank if isinstance(attention, Latent) else None
    sinks = None if isinstance(attention, Latent) else draw.floats(2, heads, scale=4)
    yield "attention", (queries, slot, lists, sinks, 1), {"values": values}
    tied = jnp.round(4 * draw.floats(3, 20000))
    yield "top_k", (tied, jnp.array([20000, 100, 5000])), {"k": 512}
