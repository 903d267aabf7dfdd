"""Keeps the experts and picks that ordinary steps return for a sequence's rows."""

import numpy as np

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.replay import Returned


class RoutingRecord:
    """Holds a sequence's choices from position `start` on, each as it was first computed.

    So across an update of the weights, a row is that from which the next token was drawn.
    """

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self._blocks: list[np.ndarray] = []

    def add(self, position: int, rows: np.ndarray) -> None:
        """Takes `rows` [T, width] of `ChunkResult.choices`, of which the first is at `position`."""
        assert position <= self.end, "a row that is wanted has been skipped"
        if len(new := rows[self.end - position :]):
            self._blocks.append(new.copy())  # a view would keep the whole step's
            self.end += len(new)

    def blocks(self, end: int) -> list[np.ndarray]:
        """Returns the rows before position `end`, as one block or none."""
        return [np.concatenate(self._blocks)[: max(0, end - self.start)]] if self._blocks else []


def split_choices(
    blocks: list[np.ndarray], config: ModelConfig, returned: Returned
) -> tuple[np.ndarray | None, dict[int, np.ndarray] | None]:
    """Joins blocks of rows, and returns the `routed_experts` and `picks` of an output."""
    experts, picks = returned.widths(config)
    ends = np.cumsum([*experts.values(), *picks.values()])
    rows = np.concatenate([np.empty((0, ends[-1]), np.int32), *blocks])
    columns, routed = iter(np.split(rows, ends[:-1], axis=1)), None
    if experts:
        routed = np.zeros((len(rows), len(config.layers), max(experts.values())), np.uint16)
        for layer, width in experts.items():
            routed[:, layer, :width] = next(columns)
    return routed, dict(zip(picks, columns, strict=True)) or None
