"""Defines the split step: one program, in which each device takes the branch of its side."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.collectives import own_rows
from dsv4_jax.parallel.layout import DATA
from dsv4_jax.parallel.sharding import mesh_part
from dsv4_jax.runtime.ffn_split import attention_side, ffn_side
from dsv4_jax.runtime.ffn_split.joint import JOINT, Side
from dsv4_jax.runtime.ffn_split.link import FIRST_RECEIPT
from dsv4_jax.step.plan import StepInputs
from dsv4_jax.step.state import State
from dsv4_jax.step.step import StepResult, step
from pallas_kernels.ops import Ops


def split_step(
    model: Model,
    params: Params,
    state: State,
    inputs: StepInputs,  # of all the replicas
    *,
    bucket: int,
    upper_rows: None = None,  # rows that skip the upper layers pass through them as padding
) -> tuple[State, tuple[StepResult, jax.Array]]:
    """Runs a step on one device of the joint mesh.

    Of `params` and `state`, what the other side holds is placeholders, which are passed on
    untouched. The array beside the result is of no use, but keeps the last reply in the program.
    """
    layout, bank, state = model.layout, state.bank, state.replace(bank=None)

    def attend(params: Params, state: State, inputs: StepInputs) -> tuple[State, StepResult]:
        own = own_rows(inputs, layout.split(DATA))
        near = _with_movable_collectives(model)
        return step(near, params, state, own, bucket=bucket, forward=attention_side.forward)

    arrays = mesh_part(params, layout), state, inputs
    run_attention, (_, result_shapes) = Side(layout, 0).trace(attend, *arrays)
    serve = partial(ffn_side.serve, model, bucket=bucket)
    run_ffns, _ = Side(layout.ffn_side, layout.devices).trace(serve, params, bank, inputs.forced)

    def on_attention_side() -> tuple[Any, ...]:
        return *run_attention(), bank, FIRST_RECEIPT

    def on_ffn_side() -> tuple[Any, ...]:
        return state, jax.tree.map(jnp.zeros_like, result_shapes), *run_ffns()

    attends = lax.axis_index(JOINT) < layout.devices
    state, result, bank, receipt = lax.cond(attends, on_attention_side, on_ffn_side)
    if bank:
        result = result._replace(expert_counts=lax.psum(jnp.where(attends, 0, bank.counts), JOINT))
        bank = bank.replace(counts=jnp.zeros_like(bank.counts))
    return state.replace(bank=bank), (result, receipt[None])


def _with_movable_collectives(model: Model) -> Model:
    """Returns the model with padded exchanges of rows, if ragged ones cannot leave its own mesh.

    They need groups of one size, so the FFN devices must fall into such groups too.
    """
    if model.layout.ffn % model.layout.context == 0:
        return model
    return replace(model, ops=replace(model.ops, send_rows=Ops.send_rows))
