"""What the other families add to the products, the router, the heads and the streams."""

import math
from functools import partial

import jax.numpy as jnp

from pallas_kernels.formats.rows import Bf16Rows
from pallas_kernels.formats.weights import Split
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.router.reference import Routing
from tests.pallas_kernels.cases import FLOAT32, LAYER, REQUANTIZED, ROUNDING, Case, store_case

FINE, ANY_SCALES = {"block": 32}, {"power_scales": False}


def linear(tokens, rows, columns, block_rows=None, **kind):
    def make(draw):
        # Runs of 32 channels differ in size, so that each needs its own scale.
        sizes = jnp.repeat(2 ** draw.integers(0, 4, tokens, columns // 32), 32, axis=1)
        x = (draw.normal(tokens, columns) * sizes).at[1].set(0)
        weight = draw.fp8_weight(2, rows, columns, **kind)
        if block_rows:
            scales = draw.floats(2, rows // block_rows, columns // 128)
            weight = weight.replace(scales=scales, block=(block_rows, 128))
        return x, weight, LAYER(1)

    return Case("linear", f"{tokens}x{columns}to{rows}", make, ROUNDING)


def bf16_linear(tokens, rows, columns):
    def make(draw):
        return draw.normal(tokens, columns), draw.bf16_weight(2, rows, columns), LAYER(1)

    return Case("linear", f"bf16-{tokens}x{columns}to{rows}", make, ROUNDING)


def grouped(bits, tokens, groups, rows, columns, tolerance=ROUNDING, **kind):
    def make(draw):
        weight = draw.tiled_weight(bits, 2, groups, rows, columns, **kind)
        return draw.normal(tokens, groups * columns), weight, LAYER(1)

    name = f"{bits}bit-{tokens}x{columns}to{rows}"
    return Case("grouped_linear", name, make, tolerance, {"quantize": True})


def with_short_scales(weight):
    """FP8 scales of 12 bits, which need both terms and widen to the reference's very weights.

    Longer ones move a rare weight by a step, and rounding the hidden values to FP8 magnifies that
    to about 1%. So those are measured against float32 instead, in a test of their own.
    """
    scales = weight.words[..., -32:] >> 12 << 12
    return weight.replace(words=weight.words.at[..., -32:].set(scales))


def experts(bits, tokens, hidden, width, limit=math.inf, scales=with_short_scales, **kind):
    def make(draw):
        shapes = (2 * width, hidden), (hidden, width)
        weights = [draw.tiled_weight(bits, 2, 4, *shape, **kind) for shape in shapes]
        return (
            draw.normal(tokens, hidden).at[2].set(0),
            draw.choices(tokens, 3, 4).at[1].set(-1),
            jnp.abs(draw.floats(tokens, 3)),
            draw.normal(tokens, hidden, scale=0.1),
            *(map(scales, weights) if bits == 8 else weights),
            LAYER(1),
        )

    return Case("experts", f"{bits}bit-{tokens}", make, REQUANTIZED, {"limit": limit})


def route(count, groups):
    def make(draw):
        # Groups tie in row 0, the best experts of a group in row 1, and all are below zero.
        logits = draw.floats(37, count).at[0].set(0).at[1, -2:].set(9)
        bias = jnp.round(draw.floats(2, count)).clip(-1, 0) / 8 - 2
        routing = Routing(bias, jnp.zeros((1, 1, 8), jnp.int32), jnp.array([-1, -1]))
        return logits, draw.integers(0, 50, 37).at[5].set(-1), routing, LAYER(1)

    options = {"scale": 2.5, "scoring": "sigmoid", "groups": groups}
    return Case("route", f"{groups[1]}of{groups[0]}", make, FLOAT32, options)


def softmax_route(count, k, groups, normalize):
    def make(draw):
        logits = draw.floats(37, count, scale=3).at[0].set(0).at[1].add(200).at[2].add(-200)
        routing = Routing(jnp.zeros((2, count)), jnp.zeros((1, 1, k), jnp.int32), jnp.full(2, -1))
        return logits, draw.integers(0, 50, 37).at[5].set(-1), routing, LAYER(1)

    options = {"scale": 1.5, "scoring": "softmax", "normalize": normalize, "groups": groups}
    return Case("route", f"{k}of{count}", make, FLOAT32, options)


def heads(kv_heads, group, size, normed):
    def make(draw):
        qkv = draw.normal(11, kv_heads, group + 2, size, scale=3).at[1].set(0)
        return qkv, draw.floats(2, 2, size) if normed else None, draw.cos_sin(11, size), LAYER(1)

    return Case("prepare_heads", f"{kv_heads}x{group}x{size}", make, ROUNDING, {"eps": 1e-6})


def stream_cases(hidden):
    def streams(draw):
        return draw.normal(9, 4, hidden).at[1].set(0)

    def weigh(draw):
        projection = Split.pack(draw.floats(2, 24, 4 * hidden, scale=hidden**-0.5))
        rest = draw.floats(2, 3), draw.floats(2, 24, scale=3), draw.floats(2, hidden)
        return streams(draw), Connection(projection, *rest), LAYER(1)

    def add(normed, draw):
        gains = draw.floats(2, hidden) if normed else None
        return streams(draw), draw.floats(9, 4), gains, LAYER(1)

    def add_engram(draw):
        keys_value = draw.normal(9, 5 * hidden, scale=3).at[2, :hidden].set(0)
        return streams(draw), keys_value, draw.floats(2, 8, hidden), LAYER(1)

    yield Case("weigh_streams", "9", weigh, 1e-4, {"rounds": 20, "eps": 1e-6, "norm_eps": 1e-20})
    yield Case("sum_streams", "normed", partial(add, True), ROUNDING, {"eps": 1e-20})
    yield Case("sum_streams", "plain", partial(add, False), ROUNDING, {"eps": 1e-20})
    yield Case("add_engram", "9", add_engram, ROUNDING, {"eps": 1e-20})


def index_keys(draw):
    return draw.normal(9, 128) + 3, draw.floats(2, 128), draw.floats(2, 128), LAYER(1)


def narrow_streams(draw):
    return draw.normal(9, 576), draw.floats(2, 576), LAYER(1)


FAMILIES = {
    "v41": [
        linear(8, 1792, 5120, **FINE),
        linear(1000, 5120, 2304, **FINE),
        linear(24, 72, 128, **FINE),
        grouped(8, 8, 8, 1024, 4096, **FINE),
        experts(4, 72, 5120, 2304, limit=2.0, **FINE),
        *stream_cases(5120),
    ],
    "glm": [
        linear(2048, 2624, 6144, **ANY_SCALES),
        grouped(16, 72, 64, 512, 192),
        grouped(8, 8, 2, 4096, 6144, ROUNDING / 2, **ANY_SCALES),  # too tight for one term
        experts(4, 40, 6144, 2048, **ANY_SCALES),
        experts(8, 8, 6144, 2048, **ANY_SCALES),
        Case("layer_norm", "9", index_keys, ROUNDING, {"eps": 1e-6}),
    ],
    "v32": [route(256, (8, 4)), linear(136, 24576, 1536, block_rows=64)],
    "v2": [
        bf16_linear(8, 2048, 10944),
        bf16_linear(264, 2048, 10944),
        linear(24, 2048, 10944, **ANY_SCALES),
        experts(16, 40, 2048, 1408),
        experts(8, 8, 2048, 1408, **ANY_SCALES),
        softmax_route(64, 6, (1, 1), normalize=False),
        softmax_route(160, 6, (8, 3), normalize=False),
        store_case("latent", Bf16Rows(576), 128, 512),
    ],
    "qwen": [heads(4, 8, 128, normed=True), softmax_route(128, 8, (1, 1), normalize=True)],
    "llama": [
        heads(3, 3, 64, normed=False),
        bf16_linear(8, 960, 576),
        Case("rms_norm", "576", narrow_streams, ROUNDING, {"eps": 1e-5}),
    ],
}
FAMILY_CASES = {f"{family}-{case}": case for family, cases in FAMILIES.items() for case in cases}
