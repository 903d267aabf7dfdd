"""Lends an engine's packed weights to the trainer, as a base on which only an adapter is learnt."""

from dataclasses import fields, replace
from typing import Any, Self

from flax import struct

from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.runtime.worker import Worker


class Frozen(struct.PyTreeNode):
    """Holds an engine's own arrays, with the ops and the dtype with which it reads them."""

    packed: Params
    model: Model = struct.field(pytree_node=False)

    @classmethod
    def of(cls, worker: Worker) -> Self:
        """Takes the backbone's weights without copying them."""
        if not worker.has_weights:
            raise ValueError(
                "The engine's weights are asleep, or were dropped by a sleep at level 2. "
                'Call wake_up(["weights"]) or update_weights first.'
            )
        model, layout = worker.model, worker.model.layout
        obstacles = {
            "offloaded experts": worker.experts,
            "ffn_parallel_size": layout.ffn,
            "decode_context_parallel_size": layout.context > 1,
            "several hosts": worker.settings.nnodes > 1,
            "TPUs": worker.mesh.devices.flat[0].platform == "tpu",
        }
        if obstacle := next((name for name, applies in obstacles.items() if applies), None):
            raise ValueError(f"The trainer cannot use the weights of an engine with {obstacle}.")
        return cls(worker.params.replace(draft=None), replace(model, config=model.config.backbone))


def no_masters() -> Params:
    """Returns master weights that freeze every parameter."""
    nothing: dict[str, Any] = dict.fromkeys(field.name for field in fields(Params))
    return Params(**nothing)
