"""Counts the bytes that a step sends between devices, from its jaxprs.

How many rows `Ops.send_rows` sends depends on the tokens. It is counted as a GPU sends it, with
experts chosen evenly, and with picks spread evenly over the shards and shared only where they must.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from dsv4_jax.cache.pages import pages_for
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.collectives import Axes, all_to_all
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime.compile.abstract import abstract_proposal, abstract_step
from dsv4_jax.scheduler.capacity import Capacity
from pallas_kernels.send_rows.reference import Stored


@dataclass
class Traffic:
    """Adds up the bytes that each device of a mesh sends. The FFN split has a mesh on each side."""

    layout: Layout
    within: int = 0  # in collectives on its own mesh
    across: int = 0  # to the other side
    collectives: int = 0  # how many there are on its own mesh
    transfers: int = 0  # how many there are to the other side

    def count(self, jaxpr: Jaxpr) -> None:
        """Adds the collectives of `jaxpr`."""
        for runs, size in _collectives(jaxpr, self.layout):
            self.within += runs * size
            self.collectives += runs

    def count_crossings(self, jaxpr: Jaxpr, senders: range) -> None:
        """Adds what each of `senders`, which are ranks of the joint mesh, sends across."""
        for runs, equation in _equations(jaxpr):
            if equation.primitive.name == "ppermute":
                sends = sum(source in senders for source, _ in equation.params["perm"])
                self.across += runs * sends * _operand_bytes(equation) // len(senders)
                self.transfers += runs * (sends > 0)


def step_traffic(
    model: Model, capacity: Capacity, bucket: int, context: int, requests: int
) -> tuple[Traffic, ...]:
    """Returns one step's traffic from the mesh and, under the FFN split, from the FFN side.

    Each replica's rows belong to that many `requests`, each with `context` tokens. The
    traffic of any draft head is included.
    """
    layout = model.layout
    pages = min(requests, layout.own_row_count(bucket)) * pages_for(context) / layout.context
    model = replace(model, ops=replace(model.ops, send_rows=partial(_send_usual_rows, pages)))
    sides = _split_traffic(model, capacity, bucket) if layout.ffn else (Traffic(layout),)
    if layout.devices > 1 and not layout.ffn:
        sides[0].count(_used(abstract_step(model, capacity, bucket).jaxpr.jaxpr))
    if layout.devices > 1 and capacity.drafts:
        drafting = capacity.draft_bucket_for(min(requests, capacity.draft_buckets[-1]))
        sides[0].count(_used(abstract_proposal(model, capacity, drafting).jaxpr.jaxpr))
    return sides


def _usual_rows(pages: float, source: Array | Stored, usual: float) -> int:
    """Returns the rows in a list of `Ops.send_rows`, if a shard's queries read so many `pages`."""
    if isinstance(source, Stored):
        usual = min(usual, pages * (1 if source.by_page else source.rows.page_rows))
    return math.ceil(usual)


def _send_usual_rows(
    pages: float, source: Array | Stored, leaving: Array, _: Array, *, axes: Axes, usual: float
) -> Array:
    """Has the shapes of `Ops.send_rows`, but a collective of only the usual size. It never runs."""
    arrived = all_to_all(source[leaving[:, : _usual_rows(pages, source, usual)]], axes)
    return jnp.broadcast_to(arrived[:, :1], (*leaving.shape, *arrived.shape[2:]))


def _collectives(jaxpr: Jaxpr, layout: Layout) -> Iterator[tuple[int, int]]:
    """Yields how often each collective of one mesh runs, and the bytes that a device sends."""
    for runs, equation in _equations(jaxpr):
        if (name := equation.primitive.name) in ("all_gather", "all_to_all", "psum"):
            groups = equation.params["axis_index_groups"]  # under the FFN split
            axes = equation.params.get("axis_name") or equation.params["axes"]
            devices = len(groups[0]) if groups else layout.size(*axes)
            to_each = {"all_gather": devices, "all_to_all": 1, "psum": 2}[name]
            yield runs, _operand_bytes(equation) * (devices - 1) * to_each // devices


def _used(jaxpr: Jaxpr) -> Jaxpr:
    """Drops what the compiler will, such as the choices that only a traced step keeps."""
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _equations(jaxpr: Jaxpr, runs: int = 1) -> Iterator[tuple[int, JaxprEqn]]:
    """Yields every equation, those in loops and calls too, with how often it runs."""
    for equation in jaxpr.eqns:
        yield runs, equation
        for nested in jaxprs_in_params(equation.params):
            yield from _equations(nested, runs * equation.params.get("length", 1))


def _operand_bytes(equation: JaxprEqn) -> int:
    operands: list[Any] = [x.aval for x in equation.invars]
    return sum(x.size * x.dtype.itemsize for x in operands)


def _split_traffic(model: Model, capacity: Capacity, bucket: int) -> tuple[Traffic, Traffic]:
    """Counts each side's branch of the split step."""
    layout, used = model.layout, _used(abstract_step(model, capacity, bucket).jaxpr.jaxpr)
    choice = next(x for _, x in _equations(used) if x.primitive.name == "cond")
    on_ffn_side, on_attention_side = (branch.jaxpr for branch in choice.params["branches"])
    near, far = Traffic(layout), Traffic(layout.ffn_side)
    near.count(on_attention_side)
    near.count_crossings(on_attention_side, range(layout.devices))
    far.count(on_ffn_side)
    far.count_crossings(on_ffn_side, range(layout.devices, layout.devices + layout.ffn))
    return near, far
