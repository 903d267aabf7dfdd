"""Checks a step's chunks, and packs them into the arrays that the device reads."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dsv4_jax.runtime.device import Batch
from dsv4_jax.sampling.controls import pack_controls
from dsv4_jax.sampling.masks import mask_words
from dsv4_jax.sampling.noise import noise_key
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.sequence import LAST_SAMPLED, NO_TOKEN, Chunk, Hit
from dsv4_jax.step.plan import (
    SCORE_ROWS,
    UNUSED,
    DraftPlan,
    blank_draft_plan,
    plan_words,
    unpack_plan,
)

BEFORE_START = -1  # in an n-gram, for a position before the first token

DraftsOf = Callable[[Chunk], list[int]]  # as `LaunchedStep.drafts`


class HostOutput(NamedTuple):
    """Holds a step's `StepOutput` once it has reached the host."""

    tokens: list[list[list[int]]]  # by replica and slot, padded with NO_TOKEN
    expert_counts: list[int]
    choices: np.ndarray | None = None


class HeldTile(NamedTuple):
    """Holds up to `bucket` of each replica's held rows, one replica after another."""

    packed: np.ndarray  # as in `HeldInputs`
    masks: np.ndarray
    rows: np.ndarray  # int32 [replicas * SCORE_ROWS, 3], of which column 0 is the row in the step
    bucket: int


def pack_plan(batch: Batch, replica: int, capacity: Capacity, vocab_size: int) -> np.ndarray:
    """Checks one replica's chunks, and packs them into its plan.

    The array is new each time, since the device may still be reading the last one.
    """
    chunks, bucket = batch.chunks[replica], batch.bucket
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
    _check("page index", pages[:, 1], 0, capacity.table_width)
    _check("entries page", pages[:, 2], 0, capacity.entry_pages)
    _check("window page", pages[:, 3], 0, capacity.window_pages)
    first_pages = np.array([c.sequence.entry_pages[0] for c in chunks for _ in c.new_pages], int)
    _check_shards(pages[:, 1], pages[:, 2], first_pages, capacity)

    plan = unpack_plan(packed, bucket, capacity.slots, capacity.drafts)
    offsets = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    floors = np.repeat([chunk.floor for chunk in chunks], counts)
    plan.rows[: ends[-1]] = np.stack([np.repeat(slots, counts), offsets, tokens, floors], axis=1)
    firsts = zip((ends - counts).tolist(), chunks, strict=True)
    sampled = [first + row for first, chunk in firsts for row in chunk.sampled_rows]
    plan.sampled_rows[: len(sampled)] = sampled
    plan.new_pages[: len(pages)] = pages
    for index, chunk in enumerate(chunks):
        if chunk.held:
            plan.held[ends[index] - len(chunk.sampled_rows) : ends[index]] = True
        if chunk.admitted:
            sequence, inputs = chunk.sequence, batch.inputs[chunk.sequence]
            key = noise_key(inputs.seed, inputs.choice)
            controls = pack_controls(inputs.params, key, sequence.prompt_length)
            plan.admissions[index] = chunk.slot, chunk.start, sequence.max_length - 1, *controls
    return packed


def pack_draft_plan(batch: Batch, capacity: Capacity) -> DraftPlan | None:
    """Returns the plan that names each chunk with drafts, or None if there is no such chunk."""
    drafting = [[chunk.slot for chunk in chunks if chunk.drafts] for chunks in batch.chunks]
    if not (most := max(map(len, drafting))):
        return None
    plan = blank_draft_plan(capacity.draft_bucket_for(most), capacity)
    for padded, slots in zip(np.split(plan.slots, len(drafting)), drafting, strict=True):
        padded[: len(slots)] = slots
    plan.least_chance[:] = batch.least_chance
    return plan


def pack_held(batch: Batch, capacity: Capacity, vocab_size: int) -> Iterator[HeldTile]:
    """Packs the held rows that have masks into tiles. A chunk's rows stay together."""
    queues = [deque[tuple[int, Chunk]]() for _ in batch.chunks]  # of first rows and their chunks
    for replica, row, chunk, inputs in batch.spans():
        if chunk.held and inputs.masks:
            drafts = min(chunk.drafts, len(inputs.masks) - 1)
            queues[replica].append((row + chunk.sampled_rows.start, chunk.for_sampling(drafts)))
    replicas, sizes = len(queues), capacity.held_buckets
    while most := max(sum(len(chunk.tokens) for _, chunk in queue) for queue in queues):
        bucket = next((size for size in sizes if size >= most), sizes[-1])
        tile = Batch([[] for _ in queues], bucket, batch.inputs)
        masks = np.zeros((replicas, bucket, mask_words(vocab_size)), np.uint32)
        rows = np.zeros((replicas, SCORE_ROWS, 3), np.int32)
        for replica, queue in enumerate(queues):
            start = 0
            while queue and (end := start + len(queue[0][1].tokens)) <= bucket:
                first, chunk = queue.popleft()
                tile.chunks[replica].append(chunk)
                masks[replica, start:end] = batch.inputs[chunk.sequence].masks[: end - start]
                rows[replica, start:end, 0] = range(first, first + end - start)
                start = end
        plans = [pack_plan(tile, replica, capacity, vocab_size) for replica in range(replicas)]
        yield HeldTile(np.concatenate(plans), np.concatenate(masks), np.concatenate(rows), bucket)


def pack_tables(hit: Hit, capacity: Capacity) -> np.ndarray:
    """Returns the entries and window page tables, int32 [2, table width], of a prefix hit."""
    entries, window = tables = np.zeros((2, capacity.table_width), np.int32)
    entries[: len(hit.entry_pages)] = hit.entry_pages
    window[list(hit.window_pages)] = list(hit.window_pages.values())
    _check("entries page", entries, 0, capacity.entry_pages)
    _check("window page", window, 0, capacity.window_pages)
    _check_shards(np.arange(len(hit.entry_pages)), np.array(hit.entry_pages), entries[0], capacity)
    return tables


def pack_known_ngrams(batch: Batch, longest: int) -> np.ndarray:
    """Returns int32 [replicas * bucket, longest] for Engram: each row's token, then earlier ones.

    A chunk with a token that only the device knows yet is left as padding.
    """
    ngrams = np.full((len(batch.chunks) * batch.bucket, longest), BEFORE_START, np.int32)
    rows, known = _pack_ngrams(batch, longest, lambda chunk: [], late=False)
    ngrams[rows] = known
    return ngrams


def pack_late_ngrams(
    batch: Batch, longest: int, previous: Callable[[], HostOutput], drafts_of: DraftsOf
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows [R] that `pack_known_ngrams` has left out, and their n-grams [R, longest].

    `previous` waits for the step in flight, which only a step that decodes has to do.
    """

    def late_tokens(chunk: Chunk) -> list[int]:
        if chunk.tokens[0] != LAST_SAMPLED:
            return drafts_of(chunk)
        sampled = previous().tokens[chunk.sequence.replica][chunk.slot]
        return [max(token, 0) for token in sampled if token != NO_TOKEN] + drafts_of(chunk)

    return _pack_ngrams(batch, longest, late_tokens, late=True)


def _pack_ngrams(
    batch: Batch, longest: int, late_tokens: Callable[[Chunk], list[int]], *, late: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and n-grams of the chunks that end in a placeholder, or of the others."""
    tokens, ends, rows = list[int](), list[int](), list[int]()
    for replica, row, chunk, _ in batch.spans():
        if (chunk.tokens[-1] <= LAST_SAMPLED) == late:
            known = slice(max(0, chunk.start - longest), chunk.end - chunk.drafts)
            tokens += [
                *[BEFORE_START] * longest,
                *chunk.sequence.tokens[known],
                *late_tokens(chunk),
            ]
            first, count = replica * batch.bucket + row, len(chunk.tokens)
            ends += range(len(tokens) - count, len(tokens))
            rows += range(first, first + count)
    indices = np.array(ends, int)[:, None] - np.arange(longest)
    return np.array(rows, np.int32), np.array(tokens, np.int32)[indices]


def _check_shards(
    page_indices: np.ndarray, pages: np.ndarray, first_pages: np.ndarray, capacity: Capacity
) -> None:
    """Raises IndexError unless the entries pages go round the shards from each sequence's first."""
    if len(bad := pages[(pages - page_indices - first_pages) % capacity.shards != 0]):
        raise IndexError(f"A plan holds the entries page {bad[0]}, which is on another shard.")


def _check(name: str, values: np.ndarray, start: int, stop: int) -> None:
    if len(bad := values[(values < start) | (values >= stop)]):
        raise IndexError(f"A plan holds the {name} {bad[0]}, outside [{start}, {stop}).")
