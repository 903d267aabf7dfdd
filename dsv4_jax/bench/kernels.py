"""Times our kernels against their CUDA peers, at the sizes of V4-Flash, Qwen3 and V2-Lite."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from dsv4_jax.bench import peers
from dsv4_jax.bench.peers import HEADS, INDEX_WIDTH, WIDTH, Call
from dsv4_jax.bench.results import Result
from dsv4_jax.bench.timing import cold_seconds
from dsv4_jax.cache.pages import PAGE_TOKENS
from pallas_kernels.attention.gpu import attention
from pallas_kernels.attention.reference import RowList
from pallas_kernels.dense_attention.gpu import dense_attention, plan_attention
from pallas_kernels.dense_attention.reference import Heads
from pallas_kernels.experts.gpu import gate_and_up
from pallas_kernels.formats.rows import Bf16Rows, Fp4Rows, Fp8Rows
from pallas_kernels.formats.weights import Tiled
from pallas_kernels.index_scores.gpu import index_scores
from pallas_kernels.linear.gpu import quantize, quantized_linear
from pallas_kernels.synthetic import Synthetic
from pallas_kernels.top_k.gpu import top_k

PAGE_ROWS, ATTENDED, TOP_K, HIDDEN, EXPERTS = 32, 640, 512, 4096, 256
SMALLEST_BUCKET = 8
# The peer's router needs a power of two for its top-k. With 8 experts a token, 48 and 3,072 tokens
# make as many rows as 64 and 4,096 do with the model's 6.
CHOSEN = 8
GROUPED, LATENT = Heads(32, 4, 128), Heads(16, 1, 576, rank=512)  # Qwen3-30B-A3B's and V2-Lite's
DENSE_DECODES = (1, 8192), (1, 131072), (64, 1024), (64, 8192)  # batch and context

# Our call, and a maker of the peer's. Of several peers, the fastest counts.
Pair = tuple[Call, Callable[[], Call | list[Call]]]


class Case(NamedTuple):
    """Describes one kernel at one size. `prepare` makes its operands."""

    name: str
    target: float | None  # the peer's time over ours
    prepare: Callable[[], Pair]


def _random(make: Callable[[Synthetic], Any]) -> Any:
    return jax.jit(lambda seed: make(Synthetic(seed)))(0)


def _call(op: Callable[..., Any], *operands: Any) -> Call:
    compiled = jax.jit(op)
    return lambda: jax.block_until_ready(compiled(*operands))


def _attention(queries: int, rows: int, peer: Callable[[np.ndarray, int], Call]) -> Pair:
    def make(draw: Synthetic) -> tuple[Any, ...]:
        pool = draw.paged_rows(Fp8Rows(WIDTH, 64), 1, rows // PAGE_ROWS, PAGE_ROWS)
        listed = RowList(pool, draw.distinct(queries, ATTENDED, rows), jnp.full(queries, ATTENDED))
        slot = jnp.zeros(queries, jnp.int32)
        return draw.normal(queries, HEADS, WIDTH), slot, [listed], draw.floats(1, HEADS), 0

    operands = _random(make)
    return _call(attention, *operands), lambda: peer(np.asarray(operands[2][0].indices), rows)


def _dense_attention(heads: Heads, batch: int, tokens: int, context: int) -> Pair:
    """Attends from the last `tokens` of each context. Neither side's plan is timed."""

    def make(draw: Synthetic) -> tuple[Any, ...]:
        row_format = Bf16Rows(heads.kv * heads.cached_size)
        rows = draw.paged_rows(row_format, batch, context // PAGE_TOKENS, PAGE_TOKENS)
        slot, token = jnp.divmod(jnp.arange(max(batch * tokens, SMALLEST_BUCKET)), tokens)
        count = jnp.where(slot < batch, context - tokens + token + 1, 0)
        plan = plan_attention(slot, count, heads=heads)
        return draw.normal(len(slot), heads.count, heads.size), plan, rows

    ours = _call(partial(dense_attention, scale=heads.size**-0.5), *_random(make))
    peer = peers.latent_attention if heads.rank else peers.grouped_attention
    return ours, partial(peer, batch, tokens, context, heads)


def _index_scores(queries: int, keys: int, *, paged: bool) -> Pair:
    def make(draw: Synthetic) -> tuple[Any, ...]:
        packed = Fp4Rows(INDEX_WIDTH)
        rows = packed.pack(draw.floats(queries, HEADS, INDEX_WIDTH))
        weights = draw.normal(queries, HEADS)
        pool = draw.paged_rows(packed, queries if paged else 1, keys // PAGE_ROWS, PAGE_ROWS)
        return rows, weights, pool, jnp.arange(queries) * paged, jnp.full(queries, keys)

    peer = peers.index_paged if paged else peers.index_prefill
    return _call(index_scores, *_random(make)), partial(peer, queries, keys)


def _top_k(rows: int, width: int, spread: float) -> Pair:
    scores, count = _random(lambda draw: (draw.floats(rows, width) * spread, jnp.full(rows, width)))
    ours = _call(partial(top_k, k=TOP_K), scores, count)
    return ours, lambda: peers.top_k(np.asarray(scores), TOP_K)


def _fp8_linear(tokens: int, rows: int = HEADS * WIDTH, columns: int = 1024) -> Pair:
    def make(draw: Synthetic) -> tuple[Any, ...]:
        x = draw.normal(max(tokens, SMALLEST_BUCKET), columns)
        return *quantize(x), draw.fp8_weight(1, rows, columns), 0

    ours = _call(partial(quantized_linear, dtype=jnp.bfloat16), *_random(make))
    return ours, partial(peers.fp8_linear, tokens, rows, columns)


@cache
def _expert_weights() -> Tiled:
    return _random(lambda draw: draw.tiled_weight(4, 1, EXPERTS, HIDDEN, HIDDEN))


def _fp4_experts(tokens: int, peer: Callable[..., Call]) -> Pair:
    affinity = np.random.default_rng(0).normal(size=(tokens, EXPERTS))
    chosen = jnp.asarray(np.argsort(affinity)[:, -CHOSEN:], jnp.int32)
    x = _random(lambda draw: draw.normal(tokens, HIDDEN))
    operands = x, chosen, _expert_weights(), jnp.int32(0)
    ours = _call(lambda *arrays: gate_and_up(*arrays)[0], *operands)
    return ours, partial(peer, affinity, CHOSEN, HIDDEN, HIDDEN)


def cases() -> Iterator[Case]:
    prefill = partial(_attention, 4096, 32768, peers.attention_prefill)
    yield Case("attention, prefill, 4096 queries", 1.0, prefill)
    for queries in (1, 64, 256):
        decode = partial(_attention, queries, 1 << 20, peers.attention_decode)
        yield Case(f"attention, decode, {queries} queries", 1.0, decode)
    for kind, heads, targets in ("grouped", GROUPED, (0.85, 1.0)), ("latent", LATENT, (0.9, 0.9)):
        prefill = partial(_dense_attention, heads, 1, 8192, 8192)
        yield Case(f"{kind} attention, prefill, 8192", targets[0], prefill)
        for batch, context in DENSE_DECODES:
            decode = partial(_dense_attention, heads, batch, 1, context)
            yield Case(f"{kind} attention, decode, {batch} x {context}", targets[1], decode)
    shapes = (4096, 32768), (64, 32768), (1, 262144)
    for (rows, width), paged in zip(shapes, (False, True, True), strict=True):
        scores = partial(_index_scores, rows, width, paged=paged)
        yield Case(f"index scores, {rows} x {width}", 1.1 if paged else 0.95, scores)
    for kind, spread in (("", 1.0), (", flat", 0.0)):
        for rows, width in shapes:
            yield Case(f"top-k, {rows} x {width}{kind}", 2.0, partial(_top_k, rows, width, spread))
    for tokens, target in ((1, 1.4), (48, 1.4), (3072, 1.7)):
        name, experts = f"FP4 experts, {tokens * CHOSEN} rows", partial(_fp4_experts, tokens)
        yield Case(name, target, partial(experts, peers.fp4_experts))
        yield Case(f"{name}, against W4A8", None, partial(experts, peers.w4a8_experts))
    for tokens, target in ((1, 1.0), (64, 1.0), (4096, 1.0)):
        yield Case(f"FP8 linear, {tokens} tokens", target, partial(_fp8_linear, tokens))


def measure(case: Case) -> Iterator[Result]:
    """Times our kernel, and its peer if that is installed."""
    ours, make_peer = case.prepare()
    calls = [ours]
    try:
        made = make_peer()
        calls += map(peers.waiting, made if isinstance(made, list) else [made])
    except ImportError as error:
        logging.warning("%s runs without its peer: %s", case.name, error)
    our_seconds, *peer = cold_seconds(calls)
    yield Result(f"{case.name}: ours", our_seconds * 1e6, "us")
    if peer:
        seconds = min(peer)
        yield Result(f"{case.name}: peer", seconds * 1e6, "us")
        yield Result(case.name, seconds / our_seconds, "x the peer's speed", at_least=case.target)
