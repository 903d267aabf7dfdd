"""Computes SwiGLU. A thread takes eight values."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.activations import Operand
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import load_floats, to_bf16
from pallas_kernels.hopper.collectives import reciprocal
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.operands import operand_like, store_operand
from pallas_kernels.hopper.rowwise import run_blocks, run_index
from pallas_kernels.hopper.thread import Ref, Vector
from pallas_kernels.ops import multiples, supports


def _sigmoid(x: Array) -> Array:
    """Uses the approximate instructions, since the exact ones would take longer than the loads."""
    code = "ex2.approx.ftz.f32 $0, $1;"
    (exp,) = thread.ptx(code, x * -math.log2(math.e), returns=[jnp.float32], pure=True)
    return reciprocal(1 + exp)


def activate_run(gate_up: Ref, row: Array, column: Array, limit: float) -> Vector:
    """Returns SwiGLU of one run of `gate_up`, whose rows hold the gates and then the up values."""
    gate, up = (load_floats(gate_up, row, column + start) for start in (0, gate_up.shape[1] // 2))
    gate = jnp.minimum(gate, limit)
    return gate * thread.join([*map(_sigmoid, thread.split(gate))]) * jnp.clip(up, -limit, limit)


@supports(mlp_width=multiples(8))
@jax.jit(static_argnames=("limit", "group"))
def swiglu(gate_up: Array, *, limit: float, group: int | None = None) -> Operand:
    """Returns SwiGLU of [T, 2F], with its FP8 form."""
    shape = len(gate_up), gate_up.shape[1] // 2

    def kernel(block: Array, gate_up: Ref, out: Any) -> None:
        row, column, _ = location = run_index(block, *shape)
        store_operand(out, location, to_bf16(activate_run(gate_up, row, column, limit)))

    out = [operand_like(*shape, group)]
    return launch("swiglu", kernel, gate_up, grid=run_blocks(*shape), out=out)[0]
