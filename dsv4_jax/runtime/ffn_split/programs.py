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
from dsv4_jax.parallel.sharding import BANKS, BY_DEVICE, WHOLE
from dsv4_jax.runtime.compile.programs import RESULT_SPECS, on_every_device, step_specs
from dsv4_jax.runtime.ffn_split import stages
from dsv4_jax.step.step import from_replicas, take_expert_counts


class AttentionPrograms(NamedTuple):
    """Holds the jitted stages that run on the attention devices."""

    begin: Any
    attend: Any
    absorb: Any
    enter_upper_layers: Any
    end: Any
    from_replicas: Any


class FfnPrograms(NamedTuple):
    """Holds the jitted stages that run on the FFN devices."""

    answer: Any
    take_expert_counts: Any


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


def attention_programs(model: Model, mesh: AnyMesh) -> AttentionPrograms:
    program = functools.partial(on_every_device, model, mesh)
    weights, state, rows = step_specs(model)
    cached, by_device = (weights, state.pools, state.tables), BY_DEVICE
    return AttentionPrograms(
        begin=program(
            stages.begin,
            (weights, state, rows),
            (state, rows, by_device),
            static_argnames=("bucket", "sizes"),
            donate_argnums=1,
        ),
        attend=program(
            stages.attend,
            (*cached, WHOLE, by_device, rows),
            (state.pools, by_device, by_device, by_device),
            static_argnames=("spec", "is_upper"),
            donate_argnums=1,
        ),
        absorb=program(stages.absorb, (by_device, by_device), by_device),
        enter_upper_layers=program(
            stages.enter_upper_layers,
            (*cached, by_device),
            (state.pools, by_device),
            donate_argnums=1,
        ),
        end=program(
            stages.end,
            (weights, state, rows, by_device),
            (state, RESULT_SPECS),
            donate_argnums=1,
        ),
        from_replicas=program(from_replicas, by_device, WHOLE),
    )


def ffn_model(model: Model) -> Model:
    """Returns the model as the FFN devices see it: the backbone, in their layout."""
    return replace(model, config=model.config.backbone, layout=model.layout.ffn_side)


def ffn_programs(model: Model, mesh: AnyMesh) -> FfnPrograms:
    """Jits the stages of the FFN devices. `model` is from `ffn_model`."""
    specs = weight_specs(describe_params(model.config), model.layout)
    program, outputs = functools.partial(on_every_device, model, mesh), (BANKS, BY_DEVICE)
    inputs = stages.Ffns(specs.moe, specs.mlp), BANKS, WHOLE, BY_DEVICE
    return FfnPrograms(
        answer=program(stages.answer, inputs, outputs, static_argnames="spec", donate_argnums=1),
        take_expert_counts=program(take_expert_counts, (BANKS,), outputs, donate_argnums=0),
    )
