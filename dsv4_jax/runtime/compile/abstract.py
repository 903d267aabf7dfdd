"""Builds the engine's arrays and step from shapes alone, for a mesh that need not exist."""

from typing import Any

import jax

from dsv4_jax.checkpoint.expert_store import abstract_bank
from dsv4_jax.checkpoint.loading.pieces import held_as, packed_type
from dsv4_jax.checkpoint.loading.shards import abstract_on, weight_shardings
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import ParamSpec, Storages, map_specs
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params, without_routed_experts
from dsv4_jax.parallel.layout import AnyMesh
from dsv4_jax.parallel.sharding import mesh_part, on_mesh
from dsv4_jax.runtime.adapters import adapters_beside
from dsv4_jax.runtime.compile.programs import programs, state_specs
from dsv4_jax.runtime.ffn_split.joint import abstract_joint_mesh
from dsv4_jax.runtime.ffn_split.programs import joint_types, split_step_program
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.step.plan import blank_draft_plan, blank_inputs
from dsv4_jax.step.state import State


def abstract_params(
    model: Model,
    mesh: AnyMesh | None = None,
    storages: Storages | None = None,
    ffn_mesh: AnyMesh | None = None,
) -> Params:
    """Returns the shapes and shardings of the weights, as the backend holds them.

    `storages` is a checkpoint's. The default is that of a release with FP4 experts.
    """

    def packed(spec: ParamSpec) -> Any:
        held = storages[spec.name] if storages else held_as(spec, spec.released, model.dtype)
        return packed_type(spec, held)

    description, layout = describe_params(model.config), model.layout
    ffn_mesh = ffn_mesh or (layout.ffn_side.abstract_mesh() if layout.ffn else None)
    shardings = weight_shardings(description, layout, mesh or layout.abstract_mesh(), ffn_mesh)
    params = jax.tree.map(abstract_on, shardings, map_specs(packed, description))
    return model.backend.repack(params)


def abstract_state(model: Model, capacity: Capacity, mesh: AnyMesh | None = None) -> State:
    mesh = mesh or model.layout.abstract_mesh()
    state = programs(model, mesh).blank_state.eval_shape(capacity=capacity)
    return placed(state, state_specs(model), mesh)


def abstract_arrays(
    model: Model,
    capacity: Capacity,
    mesh: AnyMesh | None = None,
    storages: Storages | None = None,
    *,
    pinned: bool = False,  # offloaded experts are held as on a GPU
    ffn_mesh: AnyMesh | None = None,
) -> tuple[Params, State]:
    """Returns the weights and the state as a step takes them, with offloaded experts in a bank."""
    params = abstract_params(model, mesh, storages, ffn_mesh)
    params = params.replace(adapters=adapters_beside(model, params))
    state = abstract_state(model, capacity, mesh)
    if not (capacity.offloaded and (moe := params.moe)):
        return params, state
    bank = abstract_bank((moe.gate_up, moe.down), capacity.offloaded, pinned=pinned)
    return without_routed_experts(params), state.replace(bank=bank)


def abstract_step(
    model: Model,
    capacity: Capacity,
    bucket: int,
    mesh: AnyMesh | None = None,
    *,
    upper_rows: int | None = None,
    traced: bool = False,
    storages: Storages | None = None,
    pinned: bool = False,
) -> jax.stages.Traced:
    """Returns JAX's tracing of a step on abstract inputs."""
    mesh = mesh or model.layout.abstract_mesh()
    arrays = abstract_arrays(model, capacity, mesh, storages, pinned=pinned)
    inputs = blank_inputs(bucket, capacity, model.config, traced=traced)
    step = programs(model, mesh).step
    if model.layout.ffn:
        both = abstract_joint_mesh(model.layout)
        step, arrays = split_step_program(model, both), joint_types(arrays, both)
    return step.trace(*arrays, inputs, bucket=bucket, upper_rows=upper_rows)


def abstract_proposal(model: Model, capacity: Capacity, bucket: int) -> jax.stages.Traced:
    """Returns JAX's tracing of the draft head's program, for `bucket` sequences."""
    params, state = mesh_part(abstract_params(model), model.layout), abstract_state(model, capacity)
    propose = programs(model, model.layout.abstract_mesh()).propose
    return propose.trace(params, state, blank_draft_plan(bucket, capacity))


def placed(arrays: Any, specs: Any, mesh: AnyMesh) -> Any:
    """Returns abstract arrays of the same shapes as `arrays`, sharded by `specs` on `mesh`."""
    return jax.tree.map(abstract_on, on_mesh(specs, mesh), arrays)
