"""Jits each stage for its side's mesh, and lists the arguments that each layer calls it with."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.checkpoint.loading.shards import weight_specs
from dsv4_jax.config.layers import Layer, Mixture, Mlp, ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.model.layer import layer_indices
from dsv4_jax.model.model import Model
from dsv4_jax.model.step import upper_layers
from dsv4_jax.parallel.layout import AnyMesh
from dsv4_jax.parallel.sharding import BANKS, BY_DEVICE, REPLICATED
from dsv4_jax.runtime.compile.programs import RESULT_SPECS, on_every_device, step_specs
from dsv4_jax.runtime.ffn_split import stages
from dsv4_jax.step.step import from_replicas, from_shards, take_expert_counts


class LayerArguments(NamedTuple):
    """Holds the arguments that select the programs and weights of a layer's attention and FFN."""

    attention: Layer
    is_upper: bool
    ffn: Mixture | Mlp
    indices: np.ndarray


def layer_arguments(config: ModelConfig) -> list[LayerArguments]:
    """Returns each layer's arguments, made equal where possible so that layers share programs.

    Attention's argument does not depend on the FFN, nor the reverse, nor either on hash routing.
    """
    first = config.first_upper_layer
    lower = config.layers[:first]
    specs = lower if first is None else lower + upper_layers(config)
    kinds = {type(spec.ffn): spec.ffn for spec in specs}
    return [
        LayerArguments(
            attention=replace(spec, ffn=specs[0].ffn),
            is_upper=layer >= len(lower),
            ffn=kinds[type(spec.ffn)],
            indices=np.array(layer_indices(config, layer), np.int32),
        )
        for layer, spec in enumerate(specs)
    ]


class AttentionPrograms:
    """Holds the jitted stages that run on the attention devices."""

    def __init__(self, model: Model, mesh: AnyMesh) -> None:
        program = functools.partial(on_every_device, model, mesh)
        in_place = functools.partial(program, donate_argnums=1)  # on the state, or on its pools
        weights, state, rows = step_specs(model)
        pools, cached = state.pools, (weights, state.pools, state.tables)

        specs: Any = (weights, state, rows), (state, rows, BY_DEVICE)  # of inputs and of outputs
        self.begin = in_place(stages.begin, *specs, static_argnames=("bucket", "sizes"))
        specs = (*cached, REPLICATED, BY_DEVICE, rows), (pools, BY_DEVICE, BY_DEVICE, BY_DEVICE)
        self.attend = in_place(stages.attend, *specs, static_argnames=("spec", "is_upper"))
        self.absorb = program(stages.absorb, (BY_DEVICE, BY_DEVICE), BY_DEVICE)
        specs = (*cached, BY_DEVICE), (pools, BY_DEVICE)
        self.enter_upper_layers = in_place(stages.enter_upper_layers, *specs)
        self.end = in_place(stages.end, (weights, state, rows, BY_DEVICE), (state, RESULT_SPECS))
        self.from_replicas = program(from_replicas, BY_DEVICE, REPLICATED)
        self.from_shards = program(from_shards, BY_DEVICE, REPLICATED, static_argnames="bucket")


class FfnPrograms:
    """Holds the jitted stages that run on the FFN devices, whose mesh is `mesh`."""

    def __init__(self, model: Model, mesh: AnyMesh) -> None:
        # These devices see only the backbone, in their own layout.
        model = replace(model, config=model.config.backbone, layout=model.layout.ffn_side)
        program = functools.partial(on_every_device, model, mesh, outputs=(BANKS, BY_DEVICE))
        specs = weight_specs(describe_params(model.config), model.layout)
        inputs = stages.Ffns(specs.moe, specs.mlp), BANKS, REPLICATED, BY_DEVICE
        self.answer = program(stages.answer, inputs, static_argnames="spec", donate_argnums=1)
        self.take_expert_counts = program(take_expert_counts, (BANKS,), donate_argnums=0)
