"""A step's plan: all that the host tells the device, packed into one int32 array."""

import math
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.cache.pages import (
    PAGE_TOKENS,
)
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.sampling.controls import CONTROL_WORDS
from dsv4_jax.scheduler.capacity import Capacity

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
    engram_rows: Any = None  # uint32 [replicas * T, *Engram.shape]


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
    engram_rows = (
        np.zeros((capacity.replicas * bucket, *engram.shape), np.uint32) if engram else None
    )
    return Plans(np.zeros(capacity.replicas * words, np.int32), engram_rows)


def unpack_plan(packed: Any, bucket: int, slots: int, drafts: int) -> Plan:
    views, start = [], 0
    for shape in _shapes(bucket, slots, drafts):
        views.append(packed[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return Plan(*views)


SCORE_ROWS = 64  # in one tile of the scoring program
