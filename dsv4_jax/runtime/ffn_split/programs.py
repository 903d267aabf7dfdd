"""The stages as programs, each on its own side's mesh, and the order in which layers use them."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.checkpoint.loading.shards import weight_specs
from dsv4_jax.config.layers import Layer, Mixture, Mlp, ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.model.attention.metadata import layer_indices
from dsv4_jax.model.model import Model
from dsv4_jax.model.step import upper_layers
from dsv4_jax.parallel.layout import AnyMesh
from dsv4_jax.parallel.sharding import BANKS, BY_DEVICE, WHOLE
from dsv4_jax.runtime.compile.programs import on_every_device, step_specs
from dsv4_jax.runtime.ffn_split import stages
from dsv4_jax.step.step import StepResult, from_replicas, take_expert_counts


class AttentionPrograms(NamedTuple):
    begin: Any
    attend: Any
    absorb: Any
    enter_upper_layers: Any
    end: Any
    from_replicas: Any


class FfnPrograms(NamedTuple):
    answer: Any
    take_expert_counts: Any


class Halves(NamedTuple):
    """A layer, as the arguments that choose its programs and its weights."""

    attention: Layer
    decoding: bool
    ffn: Mixture | Mlp
    layer_indices: np.ndarray


def halves(config: ModelConfig) -> list[Halves]:
    """Layers that differ only in the other half, or in being hashed, get equal arguments."""
    first = len(config.layers) if config.first_upper_layer is None else config.first_upper_layer
    specs = config.layers[:first] + (
        () if config.first_upper_layer is None else upper_layers(config)
    )
    kinds = {type(spec.ffn): spec.ffn for spec in specs}
    return [
        Halves(
            attention=replace(spec, ffn=specs[0].ffn),
            decoding=layer >= first,
            ffn=kinds[type(spec.ffn)],
            layer_indices=np.array(layer_indices(config, layer), np.int32),
        )
        for layer, spec in enumerate(specs)
    ]


def attention_programs(model: Model, mesh: AnyMesh) -> AttentionPrograms:
    program = functools.partial(on_every_device, model, mesh)
    weights, state, rows = step_specs(model)
    cached, own = (weights, state.pools, state.tables), BY_DEVICE
    result: Any = WHOLE, rows, WHOLE, WHOLE
    return AttentionPrograms(
        begin=program(
            stages.begin,
            (weights, state, rows),
            (state, rows, own),
            static_argnames=("bucket", "sizes"),
            donate_argnums=1,
        ),
        attend=program(
            stages.attend,
            (*cached, WHOLE, own, rows),
            (state.pools, own, own, own),
            static_argnames=("spec", "decoding"),
            donate_argnums=1,
        ),
        absorb=program(stages.absorb, (own, own), own),
        enter_upper_layers=program(
            stages.enter_upper_layers, (*cached, own), (state.pools, own), donate_argnums=1
        ),
        end=program(
            stages.end, (weights, state, rows, own), (state, StepResult(*result)), donate_argnums=1
        ),
        from_replicas=program(from_replicas, own, WHOLE),
    )


def ffn_model(model: Model) -> Model:
    """As the FFN devices see it."""
    return replace(model, config=model.config.backbone, layout=model.layout.ffn_side)


def ffn_programs(model: Model, mesh: AnyMesh) -> FfnPrograms:
    """`model` is from `ffn_model`."""
    specs = weight_specs(describe_params(model.config), model.layout)
    program, outputs = functools.partial(on_every_device, model, mesh), (BANKS, BY_DEVICE)
    inputs = stages.Ffns(specs.moe, specs.mlp), BANKS, WHOLE, BY_DEVICE
    return FfnPrograms(
        answer=program(stages.answer, inputs, outputs, static_argnames="spec", donate_argnums=1),
        take_expert_counts=program(take_expert_counts, (BANKS,), outputs, donate_argnums=0),
    )
