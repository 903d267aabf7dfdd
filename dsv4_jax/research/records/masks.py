"""Reads a tokenised record, whose masks and labels say which ids are padding and which count."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from dsv4_jax.research.records.keys import SCORED_MASK_KEYS

Ids = tuple[int, ...]

LARGEST_ID = 2**31 - 1
IGNORED_LABEL = -100  # as in transformers


def token_ids(name: str, value: Any) -> Ids:
    """Checks that `value` is a list of token ids, and returns them. `name` names it in an error."""
    if not isinstance(value, list | tuple | np.ndarray):
        raise ValueError(f"{name} must be text or a list of token ids, not {value!r}.")
    for token in value:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise ValueError(f"{name} holds {token!r}, which is no token id.")
        if not 0 <= int(token) <= LARGEST_ID:
            raise ValueError(f"{name} holds {token}, which is out of range for a token id.")
    return tuple(map(int, value))


def split_by_masks(ids: Ids, fields: Mapping[str, Any]) -> tuple[Ids, Ids | None]:
    """Drops the padding, and returns the context and the scored ids, if a key marks any."""
    real = _span("attention_mask", _column("attention_mask", fields, ids) or [1] * len(ids))
    positions = _column("position_ids", fields, ids)
    if positions and positions[real.start : real.stop] != list(range(len(real))):
        raise ValueError("position_ids must count from 0. Give each sequence its own record.")
    masks = {key: mask for key in SCORED_MASK_KEYS if (mask := _column(key, fields, ids))}
    if labels := _column("labels", fields, ids):
        if any(
            label not in (token, IGNORED_LABEL) for label, token in zip(labels, ids, strict=True)
        ):
            raise ValueError(f"labels must repeat the ids, or be {IGNORED_LABEL}.")
        masks["labels"] = [label != IGNORED_LABEL for label in labels]
    if not masks:
        return ids[real.start : real.stop], None
    spans = [real, *(_span(key, mask) for key, mask in masks.items())]
    start = max(real.start + 1, *(span.start for span in spans))  # nothing predicts the first
    return ids[real.start : start], ids[start : min(span.stop for span in spans)]


def _column(key: str, fields: Mapping[str, Any], ids: Ids) -> list[Any] | None:
    if key not in fields:
        return None
    if not isinstance(fields[key], list | tuple | np.ndarray) or len(fields[key]) != len(ids):
        raise ValueError(f"{key} must be a list with a value for each of the {len(ids)} ids.")
    return list(fields[key])


def _span(key: str, mask: Sequence[Any]) -> range:
    if any(value not in (0, 1) for value in mask):
        raise ValueError(f"{key} must hold only 0 and 1.")
    marked = [position for position, value in enumerate(mask) if value]
    if not marked or marked[-1] - marked[0] >= len(marked):
        raise ValueError(f"{key} must mark one unbroken run of tokens.")
    return range(marked[0], marked[-1] + 1)
