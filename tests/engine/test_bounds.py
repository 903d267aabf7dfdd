"""Every index that a step hands to an op is in bounds.

A reference op clamps a bad one, and a padding row's result is dropped, so no output shows it. A
kernel follows it, and faults only if the memory that it finds there is not zero.
"""

import dataclasses
import functools
import inspect
from collections import defaultdict

import jax
import jax.numpy as jnp
import pytest

from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from dsv4_jax.runtime.compile.programs import programs
from pallas_kernels.ops import Ops
from tests.engine.engines import DRAFTS
from tests.engine.support import all_ones, fresh_llm, generate, hitting, metric, prompt, worker
from tests.parallel.meshes import needs_eight


def within(values, stop, where=True, start=0):
    return jnp.all(~jnp.asarray(where) | ((values >= start) & (values < stop)))


def rows_exist(rows, slot, index, wanted):
    """For `index` and `wanted` [T, N]."""
    page = rows.table[slot[:, None], index // rows.page_rows]
    return {
        "layer": within(rows.layer, len(rows.pool)),
        "slot": within(slot, len(rows.table), wanted.any(1)),
        "row": within(index, rows.capacity, wanted),
        "page": within(page, rows.pool.shape[1], wanted),
    }


def attention(slot, lists, **_):
    for listed in lists:
        place, run = jnp.arange(listed.longest), listed.indices.ndim == 1
        index = listed.indices[:, None] + place if run else listed.indices
        yield {"count": within(listed.count, listed.longest + 1)}
        yield rows_exist(listed.rows, slot, index, place < listed.count[:, None])


def index_scores(keys, slot, count, blocks=None, block_size=1, **_):
    place = jnp.arange(keys.capacity if blocks is None else blocks.shape[1] * block_size)
    index = place[None]
    if blocks is not None:
        index = blocks[:, place // block_size] * block_size + place % block_size
    yield {"count": within(count, len(place) + 1)}
    yield rows_exist(keys, slot, index, place < count[:, None])


def store_rows(rows, slot, index, **_):
    yield rows_exist(rows, slot, index[:, None], index[:, None] >= 0)


def top_k(scores, count, **_):
    yield {"count": within(count, scores.shape[1] + 1)}


def compress(tails, layer, slot, position, **_):
    yield {"layer": within(layer, len(tails)), "slot": within(slot, tails.shape[1], position >= 0)}


def route(tokens, routing, layer, **_):
    hashed = (routing.table_of_layer[layer] >= 0) & (tokens >= 0)
    yield {"token": within(tokens, routing.tables.shape[1], hashed)}
    yield {"layer": within(layer, len(routing.bias))}


def experts(chosen, gate_up, layer, **_):
    layers, count, *_ = gate_up.shape
    yield {"layer": within(layer, layers), "expert": within(chosen, count, start=-1)}


def send_rows(source, leaving, arriving, **_):
    yield {"row": within(leaving, len(source), start=-1)}
    yield {"count": within(arriving, leaving.shape[1] + 1)}


BOUNDS = {each.__name__: each for each in (attention, compress, experts, index_scores, route)}
BOUNDS |= {"expert_outputs": experts, "send_rows": send_rows, "store_rows": store_rows}
BOUNDS |= {"top_k": top_k, "block_scores": top_k}


def checked_ops(verdicts):
    """The reference ops, which also add to `verdicts[op, index]` whether it was in bounds."""

    def note(name, found):
        for bounds in found:
            for what, holds in bounds.items():
                verdicts[name, what].add(bool(holds))

    def checked(name, *arguments, **options):
        op = getattr(Ops(), name)
        given = inspect.signature(op).bind(*arguments, **options).arguments
        jax.debug.callback(functools.partial(note, name), list(BOUNDS[name](**given)))
        return op(*arguments, **options)

    return Ops(**{name: functools.partial(checked, name) for name in BOUNDS})


@needs_eight
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [("mtp", ONE_DEVICE), ("v41-short", ONE_DEVICE), ("glm", Layout(context=2))],
    ids=["v4", "v41", "glm-in-shards"],
)
def test_padding_drafts_hits_and_the_longest_request_stay_in_bounds(name, layout):
    llm = fresh_llm(name, layout=layout, speculative=DRAFTS[name])
    own, verdicts = worker(llm), defaultdict(set)
    model = dataclasses.replace(own.model, ops=checked_ops(verdicts))
    checked = programs(model, own.mesh)
    own.programs = own.programs._replace(step=checked.step, propose=checked.propose)
    own.state = all_ones(own.state)  # so a place that was given no page has the page -1

    tokens = prompt(llm.max_model_len - 7)
    for prompts in [prompt(1, seed=1), prompt(126, seed=2)], [tokens], [tokens[:-2]]:
        generate(llm, prompts, hitting(max_tokens=7, logprobs=None))
    jax.effects_barrier()

    assert metric(llm, "vllm:prefix_cache_hits") > 0
    assert (metric(llm, "dsv4:decoder_skipped_tokens") > 0) == (name == "v41-short")
    assert {"index_scores", "route", "store_rows", "top_k"} < {op for op, _ in verdicts}
    assert [index for index, seen in verdicts.items() if seen != {True}] == []
