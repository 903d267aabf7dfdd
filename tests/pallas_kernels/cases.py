"""Every op at the sizes of V4-Flash, V4-Pro and a tiny model, and what V4.1 and GLM add."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.backends.selection import OLDEST_JAX_FOR_KERNELS
from pallas_kernels.attention.reference import RowList
from pallas_kernels.compress.reference import ring_rows
from pallas_kernels.cutoff.reference import NO_GOAL
from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows, Nvfp4Rows
from pallas_kernels.formats.weights import Split
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.router.reference import Routing

needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < OLDEST_JAX_FOR_KERNELS, reason="the kernels need JAX 0.11.2 or later"
)

F32 = jnp.float32
KEYS = Fp4Rows(128)
LAYER = jnp.int32  # layers arrive traced, as in the step
# Root-mean-square errors, relative to each row. One bfloat16 step is 4e-3 to 8e-3, so ROUNDING
# allows a flip in a quarter of the values; a flip before FP8 or FP4 moves a value much further.
EXACT, FLOAT32, ROUNDING, REQUANTIZED = 0.0, 2e-5, 3e-3, 1e-2


@dataclass(frozen=True)
class Sizes:
    hidden: int
    heads: int
    head_dim: int
    query_rank: int
    groups: int
    output_rank: int
    index_heads: int
    top_k: int
    experts: int
    chosen: int
    expert_width: int
    vocabulary: int


MODELS = {
    "flash": Sizes(4096, 64, 512, 1024, 8, 1024, 64, 512, 256, 6, 2048, 129280),
    "pro": Sizes(7168, 128, 512, 1536, 16, 1024, 64, 1024, 384, 6, 3072, 129280),
    "tiny": Sizes(128, 4, 128, 128, 2, 128, 16, 16, 8, 2, 128, 1000),
}


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    make: Callable  # from a `Synthetic` to the op's arguments
    tolerance: float
    options: dict = field(default_factory=dict)
    defined: Callable = lambda result, *args: result  # the parts of a result that mean something

    def __str__(self):
        return f"{self.op}-{self.name}"


def ragged(*requests, padding=0):
    """Slots and positions for requests given as (slot, first position, rows)."""
    rows = [(slot, first + i) for slot, first, count in requests for i in range(count)]
    return jnp.asarray(np.array(rows + [(0, -1)] * padding, np.int32).T)


def linear_cases(size):
    def make(kind, tokens, rows, columns, draw):
        weight = getattr(draw, f"{kind}_weight")(2, rows, columns)
        return draw.normal(tokens, columns).at[1].set(0), weight, LAYER(1)

    wide = size.groups * size.output_rank
    for tokens, rows, columns in [
        (8, size.query_rank + size.head_dim, size.hidden),
        (64, size.heads * size.head_dim, size.query_rank),
        (24, size.hidden, wide),
        (72, size.hidden, size.expert_width),
        (1000, size.hidden, wide),
    ]:
        name = f"fp8-{tokens}x{columns}to{rows}"
        yield Case("linear", name, partial(make, "fp8", tokens, rows, columns), ROUNDING)
    for tokens, rows in [(8, size.experts), (13, size.index_heads), (2048, 4 * size.head_dim)]:
        maker = partial(make, "bf16", tokens, rows, size.hidden)
        yield Case("linear", f"bf16-{tokens}to{rows}", maker, FLOAT32, {"dtype": F32})

    def grouped(bits, tokens, draw):
        width = size.heads * size.head_dim
        weight = draw.tiled_weight(bits, 2, size.groups, size.output_rank, width // size.groups)
        return draw.normal(tokens, width), weight, LAYER(1)

    for bits, tokens in [(8, 8), (8, 520), (16, 32)]:
        yield Case(
            "grouped_linear", f"{bits}bit-{tokens}", partial(grouped, bits, tokens), ROUNDING
        )


def expert_cases(size):
    def make(bits, experts, tokens, draw):
        # Expert 0 gets no token and expert 1 gets every one; two rows are padding.
        chosen = (draw.choices(tokens, size.chosen, experts - 2) + 2).at[:, 0].set(1)
        return (
            draw.normal(tokens, size.hidden),
            chosen.at[1].set(-1).at[-1].set(-1),
            jnp.abs(draw.floats(tokens, size.chosen)),
            draw.normal(tokens, size.hidden, scale=0.1),
            draw.tiled_weight(bits, 2, experts, 2 * size.expert_width, size.hidden),
            draw.tiled_weight(bits, 2, experts, size.hidden, size.expert_width),
            LAYER(1),
        )

    every_tile = (4, 32, 8), (4, 32, 40), (4, 32, 72), (4, 32, 150), (4, 8, 400)
    for bits, experts, tokens in [*every_tile, (8, 8, 40), (16, 8, 8)]:
        maker = partial(make, bits, experts, tokens)
        yield Case("experts", f"{bits}bit-{tokens}", maker, REQUANTIZED, {"limit": 2.0})

    def part(draw):
        x, chosen, shares, _, *rest = make(4, 8, 72, draw)
        if size.expert_width == 128:
            # FP8 tensor cores keep 14 bits of a sum, which can tip a hidden value to its next FP8
            # code. Among so few values that is over 1% of a row, so these sums are kept exact.
            x = jnp.round(x).clip(-3, 3)
        return x, jnp.where(chosen % 3 == 0, -1, chosen), shares, *rest

    def by_choice(result, *_):
        outputs, row_of = result
        return jnp.where(row_of[..., None] < 0, 0, outputs[row_of])

    options = {"limit": 2.0, "devices": 2}
    yield Case("expert_outputs", "4bit-72", part, REQUANTIZED, options, by_choice)

    def returned(is_shared, draw):
        outputs, row_of = draw.normal(50, size.hidden), draw.integers(-1, 50, 9, size.chosen)
        return outputs, row_of, draw.normal(9, size.hidden) if is_shared else None

    for name, is_shared in [("shared", True), ("alone", False)]:
        yield Case("add_expert_outputs", name, partial(returned, is_shared), EXACT)

    def routing(layer, draw):
        tables = draw.integers(0, size.experts, 2, 50, size.chosen)
        bias = (9 + draw.floats(2, size.experts, scale=0.05)).at[:, :4].set(9)
        logits = draw.floats(37, size.experts, scale=3).at[0, :4].set(50).at[2].add(-30)
        tokens = draw.integers(0, 50, 37).at[5].set(-1)
        return logits, tokens, Routing(bias, tables, jnp.array([1, -1])), LAYER(layer)

    for layer, name in enumerate(["hashed", "scored"]):
        yield Case("route", name, partial(routing, layer), FLOAT32, {"scale": 1.5})
    gate_up = lambda draw: (draw.normal(9, 2 * size.expert_width, scale=8),)  # noqa: E731
    yield Case("swiglu", "clamped", gate_up, ROUNDING, {"limit": 10.0})


def stream_cases(size):
    def read(rows, tokens, draw):
        connection = Connection(
            Split.pack(draw.floats(2, rows, 4 * size.hidden, scale=size.hidden**-0.5)),
            draw.floats(2, 3 if rows > 4 else 1),
            draw.floats(2, rows, scale=3),
            draw.floats(2, size.hidden),
        )
        return draw.normal(tokens, 4, size.hidden).at[1].set(0), connection, LAYER(1)

    options = {"rounds": 20, "eps": 1e-6, "norm_eps": 1e-6}
    for rows, tokens in [(24, 8), (24, 1100), (4, 3)]:
        yield Case(
            "read_streams", f"{rows}-{tokens}", partial(read, rows, tokens), ROUNDING, options
        )
    yield Case(
        "read_streams", "mixing", partial(read, 24, 8), 1e-4, options, lambda result, *_: result[1]
    )

    def write(draw):
        return draw.normal(9, 4, size.hidden), draw.normal(9, size.hidden), draw.floats(9, 5, 4)

    def write_and_read(draw):
        streams, *rest = read(24, 1100, draw)
        return streams, draw.normal(1100, size.hidden), draw.floats(1100, 5, 4), *rest

    def norm(draw):
        return draw.normal(9, size.query_rank), draw.floats(2, size.query_rank), LAYER(1)

    yield Case("write_streams", "9", write, ROUNDING)
    yield Case("pass_streams", "1100", write_and_read, ROUNDING, options)
    for op in ("rms_norm", "norm_for_linears"):
        yield Case(op, "9", norm, ROUNDING, {"eps": 1e-6})


def heads_to_rotate(count, width, draw):
    return draw.normal(9, count, width, scale=3), draw.cos_sin(9)


def pack_case(name, row_format, heads):
    maker = partial(heads_to_rotate, heads, row_format.width)
    unpack = lambda rows, *_: row_format.unpack(rows)  # noqa: E731
    return Case("pack_queries", name, maker, REQUANTIZED, {"row_format": row_format}, unpack)


def store_case(name, row_format, page_rows, normed, eps=1e-6):
    def make(draw):
        slot, index = ragged((2, 0, 3), (0, 30, 5), (1, 7, 1), padding=2)
        x = draw.normal(11, row_format.width).at[1].set(0)
        gains = draw.floats(2, normed) if normed else None
        rows = draw.paged_rows(row_format, 3, 40, page_rows, layers=2)
        return x, gains, draw.cos_sin(11), rows, slot, index

    def stored(pool, *_):
        return row_format.unpack(pool).reshape(-1, row_format.width)

    return Case("store_rows", name, make, REQUANTIZED, {"eps": eps}, stored)


def compress_case(ratio, channels):
    overlap = ratio == 4

    def make(draw):
        requests = (3, 0, 9), (0, 126, 300), (2, 255, 1), (1, 381, 3), (4, 5, 1)
        slot, position = ragged(*requests, padding=6)
        width = channels * (1 + overlap)
        tails = draw.floats(2, 5, ring_rows(ratio, overlap), 2 * width).at[:, 3].set(jnp.nan)
        raw, bias = draw.floats(len(slot), 2 * width, scale=2), draw.floats(2, ratio, width)
        return raw, bias, tails, LAYER(1), slot, position

    def completed(result, raw, bias, tails, layer, slot, position):
        done = (position >= 0) & ((position + 1) % bias.shape[1] == 0)
        return jnp.where(done[:, None], result[0], 0), jnp.nan_to_num(result[1], nan=7)

    options = {"overlap": overlap, "dtype": jnp.bfloat16}
    return Case("compress", f"{ratio}-{channels}", make, ROUNDING, options, completed)


def cache_cases(size):
    queries = partial(heads_to_rotate, size.heads, size.head_dim)
    yield Case("rotate_heads", "plain", queries, ROUNDING)
    yield Case("rotate_heads", "normed", queries, ROUNDING, {"norm_eps": 1e-6})
    yield pack_case("9", KEYS, size.index_heads)
    kv = Fp8Rows(size.head_dim, 64)
    for name, row_format, page_rows in [("kv", kv, 32), ("single", kv, 1), ("keys", KEYS, 32)]:
        yield store_case(name, row_format, page_rows, row_format.width)
    for ratio, width in {(4, size.head_dim), (4, KEYS.width), (128, size.head_dim)}:
        yield compress_case(ratio, width)


SCORED = {
    "decode": [(2, 8959, 1), (0, 2, 1), (1, 255, 3)],
    "prefill": [(1, 8000, 1), (2, 0, 13), (0, 1010, 70)],
}


def index_case(phase, row_format, heads, page_rows, blocks=None):
    def make(draw):
        slot, position = ragged(*SCORED[phase], padding=3)
        queries = row_format.pack(draw.floats(len(slot), heads, row_format.width))
        keys = draw.paged_rows(row_format, 3, 70, page_rows, layers=2)
        asked = queries, draw.normal(len(slot), heads), keys, slot
        count = (position + 1) * page_rows // 128
        if not blocks:
            return *asked, count
        count = jnp.minimum(count, 8 * blocks)
        listed = draw.distinct(len(slot), blocks, keys.capacity // 8)
        return *asked, count, jnp.where(8 * jnp.arange(blocks) < count[:, None], listed, -1)

    def visible(scores, *args):
        return jnp.where(jnp.arange(scores.shape[1]) < args[4][:, None], scores, 0)

    name, options = (f"{phase}-blocks", {"block_size": 8}) if blocks else (phase, {})
    return Case("index_scores", name, make, 1e-3, options, visible)


def ranked(k, width, draw):
    scores = draw.floats(12, width)
    scores = scores.at[0].set(1.5).at[1].set(jnp.round(scores[1])).at[2].multiply(0.0)
    scores = scores.at[3, ::3].set(jnp.nan).at[3, 1::3].set(-jnp.inf).at[3, 5].set(jnp.inf)
    scores = scores.at[4].set(-jnp.abs(scores[4])).at[5].set(jnp.nan)
    count = [width] * 6 + [0, 1, k - 1, k, k + 1, width // 2 + 3]
    return scores, jnp.minimum(jnp.array(count), width)


def selection_cases(size):
    for phase in SCORED:
        yield index_case(phase, KEYS, size.index_heads, 32)
    for width in (32, 2048, 5002, 262144 + 16384):
        maker = partial(ranked, size.top_k, width)
        yield Case("top_k", str(width), maker, EXACT, {"k": size.top_k})

    def cut(weighted, draw):
        keys = jnp.abs(draw.floats(8, size.vocabulary, scale=4))
        keys = keys.at[1].set(jnp.round(keys[1])).at[2].set(0).at[3, ::2].set(jnp.inf)
        weights = draw.integers(0, 9, *keys.shape) if weighted else None
        whole = weights[4].sum() if weighted else size.vocabulary
        goal = jnp.array([50, 70, 3, size.vocabulary - 1, whole, 1 << 30, NO_GOAL, 1])
        return jax.lax.bitcast_convert_type(keys, jnp.uint32), weights, goal

    halves = lambda keys, *_: jnp.stack([keys >> 16, keys & 0xFFFF], axis=1)  # noqa: E731
    for name, weighted in [("counted", False), ("weighted", True)]:
        yield Case("cutoff", name, partial(cut, weighted), EXACT, defined=halves)


def attending(rows):
    return ragged((2, 0, 3), (0, 62, 4), (1, 4000, rows), (3, 127, 2), padding=2)


def window_list(row_format, seen, draw):
    window = draw.paged_rows(row_format, 4, 36, 128, layers=2)
    # Nothing but NaN lies in the page that no request has reached.
    window = window.replace(pool=window.pool.at[:, window.table[:, -1]].set(~np.uint32(0)))
    return RowList(window, jnp.maximum(seen - 128, 0), jnp.minimum(seen, 128), 128)


def picked_list(row_format, page_rows, k, seen, draw):
    count = jnp.minimum(seen * page_rows // 128, k)
    picks = draw.distinct(len(seen), k, 32 * page_rows)
    picks = jnp.where(jnp.arange(k) < count[:, None], picks, -1)
    return RowList(draw.paged_rows(row_format, 4, 32, page_rows), picks, count)


def attention_cases(size):
    def make(kind, rows, draw):
        slot, position = attending(rows)
        kv, seen = Fp8Rows(size.head_dim, 64), position + 1
        lists = [window_list(kv, seen, draw)]
        if kind == "picked":
            lists.append(picked_list(kv, 32, size.top_k, seen, draw))
        elif kind == "long":  # 72 tiles
            lists.append(picked_list(kv, 192, 4608, seen, draw))
        elif kind == "all":
            lists.append(RowList(draw.paged_rows(kv, 4, 280, 1), 0 * slot, seen // 16))
        queries = draw.normal(len(slot), size.heads, size.head_dim, scale=2)
        return queries, slot, lists, draw.floats(2, size.heads, scale=4), LAYER(1)

    for kind, rows in [("window", 1), ("all", 5), ("picked", 290)]:
        yield Case("attention", kind, partial(make, kind, rows), ROUNDING)

    def large(rows, power, draw):
        queries, slot, (window,), *rest = make("window", rows, draw)
        kv, pool = window.rows.format, window.rows.pool
        scaled = window.rows.replace(pool=kv.pack(kv.unpack(pool) * 2.0**power))
        return queries * 2.0**-power, slot, [window.replace(rows=scaled)], *rest

    if size.heads == 64:
        yield Case("attention", "long", partial(make, "long", 40), ROUNDING)
        for rows, power in (1, 14), (40, 14), (40, 90):  # at 14, some groups pass 57,344
            back = partial(lambda power, result, *_: result * 2.0**-power, power)
            maker = partial(large, rows, power)
            yield Case("attention", f"{rows}-times-2e{power}", maker, ROUNDING, defined=back)


def v41_cases():
    window, entries, keys = Fp8Rows(512, group=32), Nvfp4Rows(512), Fp4Rows(128, hadamard=False)
    for name, row_format in [("window", window), ("entries", entries), ("keys", keys)]:
        yield store_case(name, row_format, 64, row_format.width, eps=1e-20)
    yield compress_case(2, 512)
    yield index_case("prefill", keys, 32, 64)
    yield index_case("prefill", keys, 32, 128, blocks=500)

    def blocks(draw):
        scores, count = ranked(512, 20000, draw)
        return scores, count, jnp.where(jnp.arange(12) % 3 == 0, -1, (count - 1) // 8)

    def counted(best, _, count, newest):
        best = jnp.nan_to_num(best, nan=7, posinf=99, neginf=-99)
        return jnp.where(8 * jnp.arange(best.shape[1]) < count[:, None], best, 0)

    yield Case("block_scores", "8", blocks, EXACT, {"size": 8}, counted)

    def attend(width, rows, draw):
        slot, position = attending(rows)
        lists = [
            window_list(replace(window, width=width), position + 1, draw),
            picked_list(replace(entries, width=width), 64, 512, position + 1, draw),
        ]
        queries = draw.normal(len(slot), 64, width, scale=2)
        return queries, slot, lists, draw.floats(2, 64, scale=4), LAYER(1)

    yield Case("attention", "picked", partial(attend, 512, 290), ROUNDING)
    yield Case("attention", "narrow", partial(attend, 128, 5), ROUNDING)


def glm_cases():
    latent, keys = Fp8Rows(576, 64), Fp8Rows(128, group=128)
    yield store_case("latent", latent, 128, 512)
    yield store_case("keys", keys, 128, None)
    yield pack_case("9", keys, 32)
    yield index_case("decode", keys, 64, 128)
    yield index_case("prefill", keys, 32, 128)
    yield Case("top_k", "1048576", partial(ranked, 2048, 1 << 20), EXACT, {"k": 2048})

    def part(heads, draw):
        slot, position = attending(150)
        queries = draw.normal(len(slot), heads, 576, scale=2)
        return queries, slot, [picked_list(latent, 128, 2048, position + 1, draw)], None, 0

    options = {"scale": 1 / 16, "values": 512}
    yield Case("attention", "picked", partial(part, 128), ROUNDING, options)
    yield Case("attention", "16-heads", partial(part, 16), ROUNDING, options)


GROUPS = linear_cases, expert_cases, stream_cases, cache_cases, selection_cases, attention_cases
CASES = {
    f"{model}-{case}": case
    for model, size in MODELS.items()
    for group in GROUPS
    for case in sorted(group(size), key=str)
}
CASES |= {f"v41-{case}": case for case in v41_cases()}
CASES |= {f"glm-{case}": case for case in glm_cases()}
