"""Joins the engine's forward pass to the plain model's backward pass, on one device or a mesh."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.sharding import PartitionSpec

from dsv4_jax.checkpoint.loading.shards import weight_specs
from dsv4_jax.families.registry import describe_params
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import DATA, AnyMesh
from dsv4_jax.parallel.sharding import BANKS, REPLICATED
from dsv4_jax.training import backward, forward
from dsv4_jax.training.packing import Pack, Weights


def batch_logprobs(
    model: Model,
    mesh: AnyMesh | None,  # the layout's or, for a model of one device, any mesh of replicas
    inverse_temperature: float,
    masters: Params,  # they get the gradient, and are not read. None freezes a parameter
    weights: Weights,
    batch: Pack,  # with arrays [B, T, ...], and the bounds of one of its B rows
) -> Array:
    """Returns the log-probability [B, T] of the token after each. Replicas share out the B rows."""

    def on_device(masters: Params, weights: Weights, batch: Pack) -> Array:
        pack = jax.tree.map(lambda x: lax.collapse(x, 0, 2), batch)
        pack = pack.replace(sequences=len(batch.token) * batch.sequences)
        logprobs = _logprobs(model, inverse_temperature, masters, weights, pack)
        return logprobs.reshape(batch.token.shape)

    if mesh is None:
        return on_device(masters, weights, batch)
    replicas = (DATA,) if model.layout.devices > 1 else mesh.axis_names
    count, multiple = len(batch.token), math.prod(mesh.shape[axis] for axis in replicas)
    batch = jax.tree.map(lambda x: jnp.resize(x, (count + -count % multiple, *x.shape[1:])), batch)
    params = weight_specs(describe_params(model.config), model.layout).replace(adapters=REPLICATED)
    learnt = params.replace(**{name: None for name, x in vars(masters).items() if x is None})
    rows = PartitionSpec(replicas)
    banks: Any = weights.bank and BANKS  # a mesh of the user's own lacks their axes
    inputs = learnt, Weights(params, banks), rows
    specs: Any = {"in_specs": inputs, "out_specs": rows, "check_vma": False}
    return jax.shard_map(on_device, mesh=mesh, **specs)(masters, weights, batch)[:count]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _logprobs(
    model: Model, inverse_temperature: float, masters: Params, weights: Weights, pack: Pack
) -> Array:
    return _score(model, inverse_temperature, recording=False)(weights, pack)[0]


def _forward(
    model: Model, inverse_temperature: float, masters: Params, weights: Weights, pack: Pack
) -> Any:
    logprobs, record = _score(model, inverse_temperature, recording=True)(weights, pack)
    return logprobs, (masters, weights, pack, record)


def _backward(model: Model, inverse_temperature: float, kept: Any, slopes: Array) -> Any:
    masters, weights, pack, record = kept
    found = backward.gradients(model, inverse_temperature, masters, weights, pack, record, slopes)
    return found, None, None


_logprobs.defvjp(_forward, _backward)


def _score(model: Model, inverse_temperature: float, *, recording: bool) -> Any:
    # `vmap` would show XLA other shapes than the engine's, and so change the order of its sums.
    return sequential_vmap(partial(forward.score, model, inverse_temperature, recording=recording))
