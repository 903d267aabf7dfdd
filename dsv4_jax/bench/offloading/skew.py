"""Skews a running model's routers towards a few experts. Random weights spread over all."""

import math
from collections.abc import Callable

import jax
import numpy as np

from dsv4_jax.runtime.worker import Worker

FULL_BIAS = 100.0  # more than any score, so that only favoured experts are chosen
FIRST_BIAS = 0.25  # about the spread of a dummy router's best scores
ROUNDS, TOLERANCE = 5, 0.2  # the most rounds of calibration, and the relative error that ends it
DAMPING = 0.7  # the log of the miss rate falls faster than the bias grows


class Skew:
    """Replaces a worker's router biases and hash tables. Its requests may be running."""

    def __init__(self, worker: Worker) -> None:
        assert worker.params.moe
        self._worker, self._even = worker, worker.params.moe.routing

    def favour(self, experts: int, bias: float = FULL_BIAS, hashed_share: float = 1) -> None:
        """Biases each layer to its first `experts`, and hashes that share of tokens to them."""
        biases, tables = np.array(self._even.bias), np.array(self._even.tables)
        biases[:, :experts] += bias
        moved = round(hashed_share * tables.shape[1])
        tables[:, :moved] = (tables[:, :moved, :1] + np.arange(tables.shape[2])) % experts
        self._install(biases, tables)

    def undo(self) -> None:
        """Gives the worker its own routers back."""
        self._install(self._even.bias, self._even.tables)

    def calibrate(
        self, experts: int, wanted: float, even: float, miss_rate: Callable[[], float]
    ) -> None:
        """Adjusts the bias towards the first `experts` until `miss_rate()` is about `wanted`.

        `even` is the miss rate with no skew.
        """
        if even <= wanted:
            self.undo()
            return
        bias = FIRST_BIAS
        for _ in range(ROUNDS):
            self.favour(experts, bias, hashed_share=1 - wanted / even)
            if abs((rate := miss_rate()) - wanted) <= TOLERANCE * wanted:
                return
            # The bounds keep a round with no miss, or with no gain, from sending the bias far off.
            progress = math.log(max(rate, 1e-9) / even) / math.log(wanted / even)
            bias /= min(max(progress, 1 / 3), 3) ** DAMPING

    def _install(self, bias: jax.typing.ArrayLike, tables: jax.typing.ArrayLike) -> None:
        params, even = self._worker.params, self._even
        assert params.moe
        bias, tables = jax.device_put((bias, tables), (even.bias.sharding, even.tables.sharding))
        routing = even.replace(bias=bias, tables=tables)
        self._worker.params = params.replace(moe=params.moe.replace(routing=routing))
