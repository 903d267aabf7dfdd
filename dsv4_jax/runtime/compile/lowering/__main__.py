"""Reads a pickled `Job` from standard input, and writes its step to the file that is named."""

import gc
import json
import logging.handlers
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import jax
from absl.logging import get_absl_logger

from dsv4_jax.runtime.compile.abstract import placed
from dsv4_jax.runtime.compile.lowering import Job, with_ops
from dsv4_jax.runtime.compile.programs import programs, step_specs
from dsv4_jax.runtime.ffn_split.joint import abstract_joint_mesh
from dsv4_jax.runtime.ffn_split.programs import SPLIT_SPECS, split_step_program
from dsv4_jax.runtime.numerics import source_digest
from pallas_kernels.hopper import custom_calls


def lower(job: Job) -> bytes:
    """Returns a line of JSON with any warnings, and then the exported step."""
    if job.source != source_digest():
        sys.exit("dsv4-jax or JAX has changed on disk since the model was loaded. Start again.")
    model = with_ops(job.model)
    if model.layout.ffn and job.program == "step":
        mesh = abstract_joint_mesh(model.layout)
        program, specs = split_step_program(model, mesh), SPLIT_SPECS
    else:
        mesh = model.layout.abstract_mesh()
        program, specs = getattr(programs(model, mesh), job.program), step_specs(model)
    leaves, tree = jax.tree.flatten(placed(job.arrays, specs, mesh))

    def step(*leaves: Any) -> Any:
        arrays = jax.tree.unflatten(tree, leaves)
        state, result = program(*arrays, **job.static)
        return jax.tree.leaves(state), result

    logged = logging.handlers.BufferingHandler(sys.maxsize)
    get_absl_logger().addHandler(logged)
    # JAX refuses custom calls whose meaning may change; the job's key covers JAX and ours.
    calls = *custom_calls.REGISTERED, "ragged_all_to_all"
    ours = [jax.export.DisabledSafetyCheck.custom_call(name) for name in calls]
    export = jax.export.export(jax.jit(step), platforms=[job.platform], disabled_checks=ours)
    exported = export(*leaves).serialize()
    warnings = [x.getMessage() for x in logged.buffer if x.levelno >= logging.WARNING]
    return json.dumps(warnings).encode() + b"\n" + exported


if __name__ == "__main__":
    gc.disable()  # lowering keeps nearly all that it makes, so collecting only takes time
    Path(sys.argv[1]).write_bytes(lower(pickle.load(sys.stdin.buffer)))
    os._exit(0)  # skips the interpreter's teardown, which is slow too
