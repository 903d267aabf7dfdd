"""Runs the step without the engine: each slot owns its pages for good."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime
from dsv4_jax.cache.pools import PageTables, describe_pools, pool_shapes
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.model.embedding import logits
from dsv4_jax.model.layer import Rows
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.step import forward
from pallas_kernels.ops import Ops

GOLDENS = Path(__file__).parents[1] / "goldens" / "deepseek-v4"
PREFILL_ROWS = 203  # no multiple of a tile, a group or a page; tests share its programs


@functools.cache
def golden(name: str, dtype) -> tuple[Model, Params]:
    checkpoint = open_checkpoint(GOLDENS / name)
    return Model(checkpoint.config, dtype, Ops()), checkpoint.load(dtype)


def golden_tokens(name: str) -> np.ndarray:
    return np.load(GOLDENS / name / "expected.npz")["tokens"]


@jax.jit(static_argnames="model", donate_argnames="pools")
def step(model, params, pools, tables, rows):
    streams, pools, choices, *_ = forward(model, params, pools, tables, rows)
    return pools, Outputs(logits(model, params, streams), streams, choices)


class Outputs(NamedTuple):
    logits: np.ndarray
    streams: np.ndarray
    choices: list


class Driver:
    """Pages are shuffled, and every word of the pools starts as NaN."""

    def __init__(self, model: Model, params: Params, *, slots: int = 2, max_tokens: int = 768):
        self.model, self.params = model, params
        pages = slots * -(-max_tokens // PAGE_TOKENS)
        units = {Lifetime.ENTRIES: pages, Lifetime.WINDOW: pages, Lifetime.SLOT: slots}
        shapes = pool_shapes(describe_pools(model.config, model.dtype), units)
        placed = jax.tree.leaves(params)[0].sharding  # as a step returns them, to share its program
        self.pools = {
            name: jnp.array(np.full(like.shape, -1, np.int32).view(like.dtype), device=placed)
            for name, like in shapes.items()
        }
        shuffled = np.random.default_rng(0).permutation
        self.tables = PageTables(
            *(shuffled(pages).astype(np.int32).reshape(slots, -1) for _ in range(2))
        )
        self.lengths = [0] * slots

    def step(self, chunks: dict[int, Sequence[int]], rows: int) -> dict[int, Outputs]:
        """Appends tokens to slots, in one step that is padded to `rows` rows."""
        plan, spans = np.full((3, rows), -1, np.int32), {}
        end = 0
        for slot, tokens in chunks.items():
            spans[slot] = span = slice(end, end := end + len(tokens))
            position = self.lengths[slot] + np.arange(len(tokens))
            plan[:, span] = np.broadcast_arrays(tokens, slot, position)
            self.lengths[slot] += len(tokens)
        self.pools, outputs = step(self.model, self.params, self.pools, self.tables, Rows(*plan))
        return {
            slot: jax.tree.map(lambda x, span=span: np.asarray(x)[span], outputs)
            for slot, span in spans.items()
        }

    def prefill(self, tokens: Sequence[int], rows: int) -> Outputs:
        """Runs `tokens` through slot 0 in full steps of `rows` rows."""
        starts = range(0, len(tokens), rows)
        return join([self.step({0: tokens[start : start + rows]}, rows)[0] for start in starts])


def join(parts: Sequence[Outputs]) -> Outputs:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
