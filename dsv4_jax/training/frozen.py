"""Lends an engine's packed weights to the trainer, as a base on which only an adapter is learnt."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp

from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.runtime.worker import Worker
from dsv4_jax.training.packing import Weights


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Frozen:
    """Stands for an engine's present weights, with the ops and the dtype that it reads them with.

    Each step replaces the arrays of offloaded experts, and each update replaces them all. So this
    pytree looks up its leaves whenever it is flattened.
    """

    model: Model
    weights: Callable[[], Weights]

    @classmethod
    def of(cls, find_worker: Callable[[], Worker]) -> Self:
        """Borrows the backbone's weights. It keeps no worker, so that an engine can still close."""
        worker = find_worker()
        model, layout = worker.model, worker.model.layout
        obstacles = {
            "ffn_parallel_size": layout.ffn,
            "decode_context_parallel_size": layout.context > 1,
            "several hosts": worker.settings.nnodes > 1,
            "TPUs": worker.mesh.devices.flat[0].platform == "tpu",
        }
        if obstacle := next((name for name, applies in obstacles.items() if applies), None):
            raise ValueError(f"The trainer cannot use the weights of an engine with {obstacle}.")
        _present_weights(worker)  # to refuse a sleeping engine at once
        backbone = replace(model, config=model.config.backbone)
        return cls(backbone, lambda: _present_weights(find_worker()))

    def check_not_captured(self) -> None:
        """Raises ValueError if a program that is being traced would hold the bank as a constant.

        Later steps move experts in host memory, and the program would read them by a stale map.
        """
        bank, is_tracing = self.weights().bank, isinstance(jnp.zeros(1), jax.core.Tracer)
        if bank and is_tracing and not isinstance(bank.expert_map, jax.core.Tracer):
            raise ValueError(
                "A base with offloaded experts must be an argument of the jitted function, and "
                "not a value that it closes over, since the engine keeps moving those experts."
            )

    def tree_flatten(self) -> tuple[Weights, Model]:
        return self.weights(), self.model

    @classmethod
    def tree_unflatten(cls, model: Model, children: Any) -> Self:
        return cls(model, partial(Weights, *children))


def no_masters() -> Params:
    """Returns master weights that freeze every parameter."""
    nothing: dict[str, Any] = dict.fromkeys(field.name for field in fields(Params))
    return Params(**nothing)


def _present_weights(worker: Worker) -> Weights:
    if not worker.has_weights:
        raise ValueError(
            "The engine's weights are asleep, or were dropped by a sleep at level 2. "
            'Call wake_up(["weights"]) or update_weights first.'
        )
    bank = worker.experts.bank.replace(read_only=True) if worker.experts else None
    return Weights(worker.params.replace(draft=None), bank)
