"""Defines a step's plan: all that the host tells the device, packed into one int32 array."""

import math
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.layer import Choices
from dsv4_jax.model.replay import choice_widths
from dsv4_jax.sampling.controls import CONTROL_WORDS
from dsv4_jax.scheduler.capacity import Capacity

UNUSED = -1  # fills every element of the plan that a step does not need
SCORE_ROWS = 64  # the rows that each replica scores in one call of the scoring program


class Plan(NamedTuple):
    """Holds views of the packed array, on the host or the device.

    A step has T rows and at most C chunks. A row's floor is the first position of its sequence that
    passes through the upper layers.
    """

    rows: Any  # [T, 4]: slot, offset from the slot's length, token (see LAST_SAMPLED), floor
    sampled_rows: Any  # [min(T, C * (1 + drafts))]: the rows at which a token is sampled
    held: Any  # [T]: UNUSED, but for the rows that are left for `sample_held` to sample
    new_pages: Any  # [pages, 4]: slot, page index, entries page, window page
    admissions: Any  # [C, 3 + CONTROL_WORDS]: slot, cached length, limit, sampling controls


class StepInputs(NamedTuple):
    """Holds a step's inputs for all the replicas, one replica after another."""

    packed: Any  # int32 [replicas * words]
    engram_rows: Any = None  # uint32 [replicas * T, *Engram.shape]
    forced: list[Choices] | None = None  # by layer; -1 where free. With these, the step is traced
    adapter: Any = None  # int32 [replicas * T]: the slot of each row's LoRA adapter, or -1


class HeldInputs(NamedTuple):
    """Holds a tile of a step's held rows with their masks, one replica after another."""

    packed: Any  # a plan whose rows are those of the tile
    masks: Any  # uint32 [replicas * R, words]: the tokens that may follow each row
    streams: Any  # with `taps`, the fields of `Forward` for SCORE_ROWS rows, of which R are used
    taps: Any
    tokens: Any  # the step's `StepResult.tokens` so far


class DraftPlan(NamedTuple):
    """Says for which sequences the draft head proposes, one replica after another."""

    slots: Any  # int32 [replicas * C], padded with UNUSED
    least_chance: Any  # float32 [replicas]: a draft that is less likely to be accepted is dropped


def blank_draft_plan(bucket: int, capacity: Capacity) -> DraftPlan:
    """Returns a plan with room for `bucket` sequences of each replica, which names none."""
    replicas = capacity.replicas
    return DraftPlan(np.full(replicas * bucket, UNUSED, np.int32), np.zeros(replicas, np.float32))


def _shapes(bucket: int, slots: int, drafts: int) -> list[tuple[int, ...]]:
    chunks = min(bucket, slots)
    sampled = min(bucket, slots * (1 + drafts))
    pages = chunks * (2 if drafts else 1) + bucket // PAGE_TOKENS
    return [(bucket, 4), (sampled,), (bucket,), (pages, 4), (chunks, 3 + CONTROL_WORDS)]


def plan_words(bucket: int, slots: int, drafts: int) -> int:
    """Returns the length of one replica's packed plan."""
    return sum(math.prod(shape) for shape in _shapes(bucket, slots, drafts))


def blank_inputs(
    bucket: int, capacity: Capacity, config: ModelConfig, *, traced: bool = False
) -> StepInputs:
    """Returns zeroed inputs of the right shapes, with which to compile a step."""
    words, rows = plan_words(bucket, capacity.slots, capacity.drafts), capacity.replicas * bucket
    return StepInputs(
        np.zeros(capacity.replicas * words, np.int32),
        np.zeros((rows, *config.engram.shape), np.uint32) if config.engram else None,
        nothing_forced(config, rows) if traced else None,
        np.zeros(rows, np.int32) if capacity.adapters else None,
    )


def nothing_forced(config: ModelConfig, rows: int) -> list[Any]:
    """Returns a `Choices` for each layer that leaves all `rows` to its router and its indexer."""

    def free(width: int | None) -> Any:
        return width and np.full((rows, width), -1, np.int32)

    (experts, picks), layers = choice_widths(config), range(len(config.layers))
    return [Choices(free(experts.get(layer)), free(picks.get(layer))) for layer in layers]


def unpack_plan(packed: Any, bucket: int, slots: int, drafts: int) -> Plan:
    """Splits one replica's packed plan into views, without copying a NumPy array."""
    views, start = [], 0
    for shape in _shapes(bucket, slots, drafts):
        views.append(packed[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return Plan(*views)
