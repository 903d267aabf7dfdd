"""A step's plan: all that the host tells the device, packed into one int32 array."""

import math
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.cache.pools import PAGE_TOKENS
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.engine.capacity import Capacity
from dsv4_jax.engine.sequence import LAST_SAMPLED, Chunk, Hit
from dsv4_jax.sampling.controls import CONTROL_WORDS, pack_controls
from dsv4_jax.sampling.noise import noise_key

UNUSED = -1  # fills every place that a step does not need


class Plan(NamedTuple):
    """Views of the packed array, on either side. A step has T rows and at most C chunks."""

    rows: Any  # [T, 4]: slot, offset from the slot's length, token (see LAST_SAMPLED), floor
    sampled_rows: Any  # [C * (1 + drafts), or T if that is less]
    drafting: Any  # [C], or [0] with no draft head: the slots that sample
    new_pages: Any  # [pages, 4]: slot, place in its tables, entries page, window page
    admissions: Any  # [C, 3 + CONTROL_WORDS]: slot, cached length, limit, sampling controls


class Plans(NamedTuple):
    """What a step is sent, replica after replica."""

    packed: Any  # int32 [replicas * words]
    recalled: Any = None  # uint32 [replicas * T, *Engram.shape]


def _shapes(bucket: int, slots: int, drafts: int) -> list[tuple[int, ...]]:
    chunks = min(bucket, slots)
    sampled, drafting = min(bucket, slots * (1 + drafts)), chunks * (drafts > 0)
    pages = chunks + drafting + bucket // PAGE_TOKENS
    return [(bucket, 4), (sampled,), (drafting,), (pages, 4), (chunks, 3 + CONTROL_WORDS)]


def plan_words(bucket: int, slots: int, drafts: int) -> int:
    return sum(math.prod(shape) for shape in _shapes(bucket, slots, drafts))


def blank_plans(bucket: int, capacity: Capacity, config: ModelConfig) -> Plans:
    """For compiling a step."""
    words, engram = plan_words(bucket, capacity.slots, capacity.drafts), config.engram
    recalled = np.zeros((capacity.replicas * bucket, *engram.shape), np.uint32) if engram else None
    return Plans(np.zeros(capacity.replicas * words, np.int32), recalled)


def unpack_plan(packed: Any, bucket: int, slots: int, drafts: int) -> Plan:
    views, start = [], 0
    for shape in _shapes(bucket, slots, drafts):
        views.append(packed[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return Plan(*views)


def pack_plan(chunks: list[Chunk], bucket: int, capacity: Capacity, vocab_size: int) -> np.ndarray:
    """A new array each time: the device may still be reading the last one."""
    packed = np.full(plan_words(bucket, capacity.slots, capacity.drafts), UNUSED, np.int32)
    if not chunks:  # an idle replica runs the step too
        return packed
    counts = np.array([len(chunk.tokens) for chunk in chunks])
    ends = np.cumsum(counts)
    slots = np.array([chunk.slot for chunk in chunks])
    tokens = np.array([token for chunk in chunks for token in chunk.tokens])
    pages = np.array([(c.slot, *page) for c in chunks for page in c.new_pages], int).reshape(-1, 4)

    # On the device a bad index is clamped, wrapped or dropped, and nothing is raised.
    _check("slot", slots, 0, capacity.slots)
    _check("token", tokens, LAST_SAMPLED - capacity.drafts, vocab_size)
    _check("position", np.array([chunk.end - 1 for chunk in chunks]), 0, capacity.max_model_len)
    _check("table place", pages[:, 1], 0, capacity.table_width)
    _check("entries page", pages[:, 2], 0, capacity.entry_pages)
    _check("window page", pages[:, 3], 0, capacity.window_pages)
    _check_shards(pages[:, 1], pages[:, 2], capacity)

    plan = unpack_plan(packed, bucket, capacity.slots, capacity.drafts)
    offsets = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    floors = np.repeat([chunk.floor for chunk in chunks], counts)
    plan.rows[: ends[-1]] = np.stack([np.repeat(slots, counts), offsets, tokens, floors], axis=1)
    firsts = zip((ends - counts).tolist(), chunks, strict=True)
    sampled = [first + row for first, chunk in firsts for row in chunk.sampled_rows]
    plan.sampled_rows[: len(sampled)] = sampled
    if capacity.drafts:
        plan.drafting[: len(chunks)] = np.where([c.samples for c in chunks], slots, UNUSED)
    plan.new_pages[: len(pages)] = pages
    for index, chunk in enumerate(chunks):
        if chunk.admitted:
            sequence = chunk.sequence
            key = noise_key(sequence.seed, sequence.choice)
            controls = pack_controls(sequence.params, key, sequence.prompt_length)
            plan.admissions[index] = chunk.slot, chunk.start, sequence.max_length - 1, *controls
    return packed


def pack_tables(hit: Hit, capacity: Capacity) -> np.ndarray:
    """int32 [2, pages a request]: the entries and window tables of a slot that starts at `hit`."""
    entries, window = tables = np.zeros((2, capacity.table_width), np.int32)
    entries[: len(hit.entry_pages)] = hit.entry_pages
    window[list(hit.window_pages)] = list(hit.window_pages.values())
    _check("entries page", entries, 0, capacity.entry_pages)
    _check("window page", window, 0, capacity.window_pages)
    _check_shards(np.arange(len(hit.entry_pages)), np.array(hit.entry_pages), capacity)
    return tables


def _check_shards(places: np.ndarray, pages: np.ndarray, capacity: Capacity) -> None:
    if len(bad := pages[(pages - places) % capacity.shards != 0]):
        raise IndexError(f"A plan holds the entries page {bad[0]}, which is on another shard.")


def _check(name: str, values: np.ndarray, start: int, stop: int) -> None:
    if len(bad := values[(values < start) | (values >= stop)]):
        raise IndexError(f"A plan holds the {name} {bad[0]}, outside [{start}, {stop}).")
