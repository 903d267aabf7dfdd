"""Checks the experts and picks to replay, since the device would clamp or wrap a bad index."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.config.layers import Makes, ModelConfig


def choice_widths(config: ModelConfig) -> tuple[dict[int, int], dict[int, int]]:
    """Returns two dicts by layer: the experts a token gets, and the most entries it picks."""
    return {index: ffn.experts_per_token for index, ffn in config.mixtures.items()}, {
        index: layer.compression.selection.top_k
        for index, layer in enumerate(config.layers)
        if layer.compression and layer.compression.selection and Makes.PICKS in layer.makes
    }


class Returned(NamedTuple):
    """Says which of its choices every step returns."""

    experts: bool = False
    picks: bool = False

    def widths(self, config: ModelConfig) -> tuple[dict[int, int], dict[int, int]]:
        """Returns what is returned of `choice_widths`, in the order of a step's columns."""
        experts, picks = choice_widths(config)
        return experts if self.experts else {}, picks if self.picks else {}

    def columns(self, config: ModelConfig) -> int:
        return sum(sum(by_layer.values()) for by_layer in self.widths(config))

    def check(self, config: ModelConfig) -> None:
        experts, picks = self.widths(config)
        if self.experts and not experts:
            raise ValueError("enable_return_routed_experts is set, but the model has no experts.")
        if self.picks and not picks:
            raise ValueError("enable_return_picks is set, but the model has no indexer.")


NOTHING_RETURNED = Returned()


def checked_experts(config: ModelConfig, rows: int, by_layer: Any) -> dict[int, np.ndarray]:
    """Validates the experts to replay, and returns int32 [rows, k] by layer.

    A row keeps its order, since that is the order in which the experts' outputs are added.
    """
    experts = _arrays("experts", by_layer, rows, choice_widths(config)[0])
    for layer, chosen in experts.items():
        ffn, name = config.mixtures[layer], f"experts of layer {layer}"
        if chosen.shape[1] != ffn.experts_per_token:
            raise ValueError(
                f"The {name} have {chosen.shape[1]} to a row, not {ffn.experts_per_token}."
            )
        unforced = (chosen == -1).all(1, keepdims=True)
        outside = ~unforced & ((chosen < 0) | (chosen >= ffn.experts))
        _refuse(name, chosen, outside, f"is not one of the {ffn.experts} experts")
        if not ffn.hashed:  # nothing stops a checkpoint's table from naming an expert twice
            _refuse_repeats(name, chosen)
    return {layer: chosen.astype(np.int32) for layer, chosen in experts.items()}


def checked_picks(config: ModelConfig, rows: int, by_layer: Any) -> dict[int, np.ndarray]:
    """Validates the picks to replay, and returns int32 [rows, top_k] by layer.

    Each row is sorted and padded with -1, however it was given.
    """
    widths, checked = choice_widths(config)[1], {}
    for layer, picks in _arrays("picks", by_layer, rows, widths).items():
        compression, name = config.layers[layer].compression, f"picks of layer {layer}"
        assert compression
        if picks.shape[1] > widths[layer]:
            raise ValueError(f"The {name} have {picks.shape[1]} to a row, over {widths[layer]}.")
        visible = np.arange(1, rows + 1)[:, None] // compression.ratio
        _refuse(name, picks, (picks < -1) | (picks >= visible), "is no entry that this row sees")
        _refuse_repeats(name, picks)
        checked[layer] = np.full((rows, widths[layer]), -1, np.int32)
        as_unsigned = picks.astype(np.uint32)  # so that -1 sorts last
        checked[layer][:, : picks.shape[1]] = np.sort(as_unsigned, axis=1).view(np.int32)
    return checked


def _arrays(
    kind: str, by_layer: Any, rows: int, layers: Mapping[int, int]
) -> dict[int, np.ndarray]:
    if not isinstance(by_layer, Mapping):
        raise ValueError(f"The {kind} to replay must be a dict of arrays, by layer.")
    arrays = {layer: np.asarray(array) for layer, array in by_layer.items()}
    for layer, array in arrays.items():
        if layer not in layers:
            raise ValueError(f"Layer {layer!r} has no {kind}; those that do are {[*layers]}.")
        if array.dtype.kind not in "iu" or array.ndim != 2 or len(array) != rows:
            raise ValueError(
                f"The {kind} of layer {layer} must be integers with a row for each token but the "
                f"last, of which there are {rows}; got {array.dtype} of shape {array.shape}."
            )
    return arrays


def _refuse_repeats(name: str, chosen: np.ndarray) -> None:
    ordered = np.sort(chosen, axis=1)
    later, earlier = ordered[:, 1:], ordered[:, :-1]
    _refuse(name, later, (later == earlier) & (later >= 0), "comes twice")


def _refuse(name: str, values: np.ndarray, bad: np.ndarray, why: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(f"In row {row} of the {name}, {values[row, column]} {why}.")
