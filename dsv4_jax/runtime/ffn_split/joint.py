"""Runs a function that was written for one side's mesh on the joint mesh of both sides.

A program has one mesh, and two sides of any sizes make no grid. So the joint mesh has a single
axis, with the attention devices first. A side's function is traced with the side's own axes, and
each of its collectives is then replaced by one over the same devices of the joint mesh.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import AXES, Layout

JOINT = "joint"
EACH_DEVICE = PartitionSpec(JOINT)  # every device's own array, joined along the first axis

Groups = list[list[int]]


def ffn_mesh_of(params: Params) -> Mesh:
    return jax.tree.leaves((params.moe, params.mlp))[0].sharding.mesh


def joint_mesh(mesh: Mesh, ffn_mesh: Mesh) -> Mesh:
    return Mesh([*mesh.devices.flat, *ffn_mesh.devices.flat], (JOINT,), (AxisType.Auto,))


def abstract_joint_mesh(layout: Layout) -> AbstractMesh:
    return AbstractMesh((layout.devices + layout.ffn,), (JOINT,), (AxisType.Auto,))


class Side(NamedTuple):
    """Says where one side's mesh lies in the joint mesh."""

    layout: Layout
    first: int  # the rank of its first device

    def trace(self, function: Callable[..., Any], *arrays: Any) -> tuple[Callable[[], Any], Any]:
        """Returns what computes `function(*arrays)` on this side, and the shapes of the result."""
        axes = [(axis, self.layout.size(axis)) for axis in AXES]
        jaxpr, shapes = jax.make_jaxpr(function, axis_env=axes, return_shape=True)(*arrays)
        run = partial(jaxpr_as_fun(self._moved(jaxpr)), *jax.tree.leaves(arrays))
        return lambda: jax.tree.unflatten(jax.tree.structure(shapes), run()), shapes

    def _moved(self, node: Any) -> Any:
        """Returns a jaxpr, or an equation's parameter, with its collectives on the joint mesh."""
        if isinstance(node, Jaxpr):
            equations = [*map(self._moved_equation, node.eqns)]
            return node.replace(eqns=equations, effects=_without_side_axes(node.effects))
        if isinstance(node, ClosedJaxpr):
            return ClosedJaxpr(self._moved(node.jaxpr), node.consts)
        return tuple(map(self._moved, node)) if type(node) is tuple else node

    def _moved_equation(self, equation: JaxprEqn) -> JaxprEqn:
        if (effects := _without_side_axes(equation.effects)) == equation.effects:
            return equation
        if not {"axis_name", "axes"} & equation.params.keys():  # a loop, or a call
            params = {name: self._moved(param) for name, param in equation.params.items()}
            return equation.replace(params=params, effects=effects)
        replacement = jax.jit(partial(self._collective, equation))
        (call,) = jax.make_jaxpr(replacement)(*(x.aval for x in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars, effects=effects)

    def _collective(self, equation: JaxprEqn, *operands: Array) -> Any:
        """Computes one of the side's collectives, or an index along one of its axes."""
        bind, params = equation.primitive.bind, equation.params
        key = "axes" if "axes" in params else "axis_name"
        groups = self._groups(np.atleast_1d(params[key]).tolist())
        size, ranks = len(groups[0]), np.zeros(lax.axis_size(JOINT), np.int32)
        ranks[groups] = range(size)
        rank = jnp.asarray(ranks)[lax.axis_index(JOINT)]
        if equation.primitive.name == "axis_index":
            return rank

        # XLA wants every device in a group, though the other side never runs this collective.
        others = np.setdiff1d(range(len(ranks)), groups)
        if len(others) % size == 0:
            everyone = tuple(map(tuple, groups + others.reshape(-1, size).tolist()))
            return bind(*operands, **params | {key: (JOINT,), "axis_index_groups": everyone})
        # Only a sum may have groups of unequal size. So each device gets all of its group's
        # operands from one, and works the collective out by itself.
        gathered = [_gather_by_sum(x, rank, size, [*groups, others.tolist()]) for x in operands]
        alone = jax.vmap(partial(bind, **params | {key: ("group",)}), axis_name="group")
        return jax.tree.map(lambda results: results[rank], alone(*gathered))

    def _groups(self, axes: list[str]) -> Groups:
        """Returns the joint ranks of each set of devices that differ only along `axes`."""
        layout = self.layout
        ranks = self.first + np.arange(layout.devices).reshape(*map(layout.size, AXES))
        last = np.moveaxis(ranks, [*map(AXES.index, axes)], range(-len(axes), 0))
        return last.reshape(-1, layout.size(*axes)).tolist()


def _gather_by_sum(x: Array, rank: Array, size: int, groups: Groups) -> Array:
    """Stacks the `x` of a group's devices. Their bits are added to zeros, which is exact."""
    bits = x.view(f"uint{8 * x.dtype.itemsize}")
    stack = jnp.zeros((size, *x.shape), bits.dtype).at[rank].set(bits)
    return lax.psum(stack, JOINT, axis_index_groups=groups).view(x.dtype)


def _without_side_axes(effects: Any) -> frozenset[Any]:
    """Drops the effects by which JAX marks whatever uses one of a side's axes."""
    return frozenset(effect for effect in effects if getattr(effect, "name", None) not in AXES)
