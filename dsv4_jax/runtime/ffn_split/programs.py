"""Jits the split step for the joint mesh, and gives the shapes of its arguments."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import AnyMesh
from dsv4_jax.parallel.sharding import REPLICATED
from dsv4_jax.runtime.compile.programs import Programs, programs, step_program
from dsv4_jax.runtime.ffn_split.joint import EACH_DEVICE, joint_mesh
from dsv4_jax.runtime.ffn_split.step import split_step

SPLIT_SPECS = EACH_DEVICE, EACH_DEVICE, REPLICATED  # of the weights, the state and the inputs


def split_programs(model: Model, mesh: Mesh, ffn_mesh: Mesh) -> Programs:
    """Returns the programs of the attention side's `mesh`, with a step that spans both sides."""
    step = split_step_program(model, joint_mesh(mesh, ffn_mesh))
    return programs(model, mesh)._replace(step=step)


def split_step_program(model: Model, both: AnyMesh) -> Any:
    return step_program(model, both, split_step, SPLIT_SPECS, EACH_DEVICE)


def joint_types(arrays: Any, both: AnyMesh) -> Any:
    """Returns the types with which the step takes `arrays`, each of which lies on one side."""

    def joint_type(x: Any) -> jax.ShapeDtypeStruct:
        rows, *rest = x.sharding.shard_shape(x.shape)
        sharding = NamedSharding(both, EACH_DEVICE)
        return jax.ShapeDtypeStruct((rows * both.size, *rest), x.dtype, sharding=sharding)

    return jax.tree.map(joint_type, arrays)
