"""Exposes the model as a pure function of its parameters, for `jax.jit`, `vmap` and `grad`.

model, params = functional.load("nano")
logprobs = jax.jit(functional.token_logprobs)(model, params, tokens)
logits = jax.jit(functional.forward)(model, params, tokens).logits
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from dsv4_jax.backends.selection import build_model
from dsv4_jax.checkpoint.adapters import peft
from dsv4_jax.checkpoint.adapters.adapter import Adapter, check_adapter, new_adapter, pack_adapter
from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.engram import EngramTables
from dsv4_jax.checkpoint.masters import saving
from dsv4_jax.checkpoint.masters.params import Masters, checked_types, load_masters, pack
from dsv4_jax.checkpoint.matching import check_same_model
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.settings import Settings
from dsv4_jax.llm import LLM
from dsv4_jax.model import embedding, sequence
from dsv4_jax.model.replay import choice_widths
from dsv4_jax.model.rounding import EXACT, Rounding
from dsv4_jax.parallel.layout import AnyMesh, Layout
from dsv4_jax.runtime import jax_setup
from dsv4_jax.runtime.runner import worker_of
from dsv4_jax.runtime.startup import open_model
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.training.frozen import Frozen, no_masters
from dsv4_jax.training.logprobs import batch_logprobs
from dsv4_jax.training.packing import Pack, Weights, positions

__all__ = [
    "Adapter",
    "Model",
    "Output",
    "Rounding",
    "forward",
    "frozen",
    "init_adapter",
    "load",
    "load_adapter",
    "save",
    "save_adapter",
    "token_logprobs",
]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Model:
    """Holds everything about a model that is not learnt.

    It is a pytree with no leaves, so any JAX transformation accepts it as an argument.
    """

    config: ModelConfig
    mesh: Mesh  # on which `load` put the parameters
    _layout: Layout
    _checkpoint: Checkpoint
    _engram_tables: EngramTables | None


class Output(NamedTuple):
    """Holds what `forward` returns. Row t is token t's; dicts are by layer, as in a `Trace`."""

    logits: Array  # [T, V]
    experts: dict[int, Array]  # [T, k]
    picks: dict[int, Array]  # [T, top_k, or as wide as a replay], ascending, then -1
    index_scores: dict[int, Array]  # [T, entries]; -inf where the row does not see the entry
    hidden_states: dict[int, Array]  # [T, streams, D]


def load(
    model: str | os.PathLike[str] = "nano",
    *,
    tokenizer: str | None = None,
    revision: str | None = None,
    load_format: str = "auto",
    hf_overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    data_parallel_size: int = 1,
    tensor_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
    devices: Sequence[jax.Device] | None = None,
) -> tuple[Model, Masters]:
    """Loads a model and its float32 parameters. The arguments mean what they do for `LLM`."""
    checkpoint = open_checkpoint(
        model, load_format=load_format, hf_overrides=hf_overrides, seed=seed, revision=revision
    )
    settings = Settings(
        data_parallel_size=data_parallel_size,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
    )
    config, layout = checkpoint.config, Layout.of(settings)
    layout.check(config)
    jax_setup.use_compilation_cache()
    with jax_setup.without_context_mesh():
        if devices is None and layout.devices == 1:
            devices = [*jax.device_put(0).devices()]  # which follows `jax.default_device`
        mesh, _ = jax_setup.start_meshes(settings, jax_setup.checked_devices(devices, settings))
        static = Model(config, mesh, layout, checkpoint, checkpoint.engram_tables(tokenizer))
        return static, load_masters(checkpoint, layout, mesh)


def save(model: Model, params: Masters, folder: str | os.PathLike[str]) -> None:
    """Writes a checkpoint in the released layout. The folder must be new or empty."""
    _check_params(model, params)
    saving.save(model._checkpoint, params, folder)


def frozen(llm: LLM) -> tuple[Model, Frozen]:
    """Returns an engine's model, and a view of its packed weights on which to train an adapter."""
    base = Frozen.of(lambda: worker_of(llm.engine.runner))
    worker, checkpoint = worker_of(llm.engine.runner), open_model(llm.settings)
    config, layout = base.model.config, base.model.layout
    return Model(config, worker.mesh, layout, checkpoint, worker.engram_tables), base


def init_adapter(
    model: Model,
    r: int = 8,
    lora_alpha: float = 8,
    target_modules: Sequence[str] | None = None,  # by default, all that can be adapted
    *,
    use_rslora: bool = False,
    seed: int = 0,
) -> Adapter:
    """Returns a LoRA adapter that changes nothing yet. The arguments mean what they do in PEFT."""
    return new_adapter(model.config, r, lora_alpha, target_modules, use_rslora, seed)


def load_adapter(model: Model, folder: str | os.PathLike[str]) -> Adapter:
    """Reads an adapter from one of PEFT's folders."""
    return jax.device_put(peft.read_adapter(model.config, folder))


def save_adapter(model: Model, adapter: Adapter, folder: str | os.PathLike[str]) -> None:
    """Writes an adapter as PEFT does. The folder must be new or empty."""
    check_adapter(model.config, adapter)
    peft.write_adapter(adapter, folder)


def token_logprobs(
    model: Model,
    params: Masters | Frozen,
    tokens: ArrayLike,  # [T] ids, or a batch [B, T]
    segment_ids: ArrayLike | None = None,  # like `tokens`: a sequence starts where the id changes
    temperature: float = 1.0,
    dtype: str = "auto",  # a frozen base has its engine's
    *,
    adapter: Adapter | None = None,
) -> Array:
    """Returns the log-probability [..., T - 1] of each token after the first, as the engine would.

    It is 0 for a token that starts a sequence. `temperature` and `dtype` must be static.
    """
    _check_base(model, params, dtype)
    if adapter is not None:
        check_adapter(model.config, adapter)
    ids = jnp.asarray(tokens)
    segments = jnp.zeros_like(ids) if segment_ids is None else jnp.asarray(segment_ids)
    if ids.ndim not in (1, 2) or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"tokens must be integer ids [T] or [B, T], got {jax.typeof(ids)}.")
    if segments.shape != ids.shape or not jnp.issubdtype(segments.dtype, jnp.integer):
        wanted = f"integers {[*ids.shape]}, like tokens"
        raise ValueError(f"segment_ids must be {wanted}, got {jax.typeof(segments)}.")
    if isinstance(temperature, jax.core.Tracer):
        raise ValueError(
            "temperature must be a Python number, since the sampler inverts it in float64. Close "
            "over it, or name it in jit's static_argnames."
        )
    if dtype not in ("auto", "float32"):
        raise ValueError(f'dtype must be "auto" or "float32", got {dtype!r}.')
    inverse = SamplingParams(temperature=temperature).inverse_temperature
    options = segment_ids is not None, inverse, dtype
    return _token_logprobs(model, params, adapter, ids, segments, *options)


@jax.jit(static_argnames=("is_packed", "inverse_temperature", "dtype"))
def _token_logprobs(
    model: Model,
    params: Masters | Frozen,
    adapter: Adapter | None,
    ids: Array,
    segments: Array,
    is_packed: bool,
    inverse_temperature: float,
    dtype: str,
) -> Array:
    config, device, length = model.config, model.mesh.devices.flat[0], ids.shape[-1]
    if isinstance(params, Frozen):
        engine, masters, (packed, bank) = params.model, no_masters(), params.weights()
    else:
        # A TPU's kernels read weights that have been repacked on the host.
        kernels = "xla" if device.platform == "tpu" else "auto"
        engine = build_model(config, dtype, kernels, device, model._layout)
        masters, packed = params.weights, pack(jax.lax.stop_gradient(params), engine.dtype)
        bank = None
    if adapter is not None:
        stacks = pack_adapter(config, adapter, max(adapter.ranks.values()))
        masters = masters.replace(adapters=stacks)
        packed = packed.replace(adapters=jax.lax.stop_gradient(stacks))
    rows, position = jnp.atleast_2d(ids).astype(jnp.int32), positions(jnp.atleast_2d(segments))
    known = jnp.clip(rows, 0, config.vocab_size - 1)
    lookups = jax.vmap(partial(_engram_rows, model))(known, position)
    batch = Pack(known, position, lookups, longest=length, sequences=length if is_packed else 1)
    # The parameters may have been moved since they were loaded, to a mesh of the user's own.
    mesh = model.mesh if model.mesh.size > 1 else _mesh_of(params, ids)
    weights = Weights(packed, bank)
    logprobs = batch_logprobs(engine, mesh, inverse_temperature, masters, weights, batch)
    # JAX cannot raise under jit, so a sequence's results are NaN from its first bad id on.
    column = jnp.arange(length)
    spoilt = jax.lax.cummax(jnp.where(known != rows, column, -1), axis=1) >= column - position
    logprobs = jnp.where(spoilt[:, 1:], jnp.nan, logprobs[:, :-1])
    return jnp.where(position[:, 1:] > 0, logprobs, 0).reshape(*ids.shape[:-1], length - 1)


def forward(
    model: Model,
    params: Masters,
    tokens: ArrayLike,  # [T] ids, from position 0
    *,
    experts: Mapping[int, ArrayLike] | None = None,  # [T, k], to replay
    picks: Mapping[int, ArrayLike] | None = None,  # [T, any width], to replay
    rounding: Rounding = EXACT,
) -> Output:
    """Runs the model over one sequence, optionally replaying given experts and picks.

    A row depends on no later token, so a batch may be padded on the right with any id.
    """
    config, ids = model.config, jnp.asarray(tokens)
    if ids.ndim != 1 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be one sequence of integer ids, got {ids.dtype} of shape {ids.shape}. "
            "For a batch, use jax.vmap."
        )
    routed, top_k = choice_widths(config)
    forced: Any = {
        "experts": _checked_replay("experts", experts, len(ids), routed),
        "picks": _checked_replay("picks", picks, len(ids), dict.fromkeys(top_k)),
    }
    weights, inner = params.with_tables(), sequence.sequence_model(config, rounding)
    with jax.default_matmul_precision("highest"):
        streams = rounding.of_activation(embedding.embed(inner, weights, ids))
        lookups = _engram_rows(model, ids, jnp.arange(len(ids)))
        streams, traces = sequence.forward(inner, weights, streams, ids, lookups, **forced)
        logits = embedding.logits(inner, weights, streams)
    # JAX clamps a bad id and cannot raise under jit, so logits are NaN from the first bad id on.
    valid = jnp.cumsum((ids < 0) | (ids >= config.vocab_size)) == 0
    widths = top_k | {layer: max(top_k[layer], x.shape[1]) for layer, x in forced["picks"].items()}
    indexed = {layer: trace.indexing for layer, trace in enumerate(traces) if trace.indexing}
    return Output(
        logits=jnp.where(valid[:, None], logits, jnp.nan),
        experts={layer: x.experts for layer, x in enumerate(traces) if x.experts is not None},
        picks={i: _mask_to_indices(x.picked, widths[i]) for i, x in indexed.items()},
        index_scores={i: jnp.where(x.visible, x.scores, -jnp.inf) for i, x in indexed.items()},
        hidden_states={layer: trace.streams for layer, trace in enumerate(traces)},
    )


def _check_base(model: Model, params: Masters | Frozen, dtype: str) -> None:
    if not isinstance(params, Frozen):
        _check_params(model, params)
        return
    check_same_model("The frozen base's model", params.model.config, model.config)
    if dtype == "float32" and params.model.dtype != jnp.float32:
        raise ValueError('dtype is "float32", but the frozen base is from an engine that rounds.')
    params.check_not_captured()


def _check_params(model: Model, params: Masters) -> None:
    check_same_model("The parameters' model", checked_types(params).formats.config, model.config)


def _mesh_of(*arrays: Any) -> AnyMesh | None:
    """Returns a mesh of several devices on which any of the arrays lies, unless in `shard_map`."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.size > 1 and not mesh.manual_axes), None)


def _engram_rows(model: Model, ids: Array, position: Array) -> Array | None:
    """Looks up each token's n-grams by a host callback, since Engram's tables stay on the host."""
    if not (tables := model._engram_tables) or not (engram := model.config.engram):
        return None
    earlier = jnp.arange(len(ids))[:, None] - jnp.arange(engram.longest)
    clamped = jnp.clip(ids.astype(jnp.int32), 0, model.config.vocab_size - 1)
    return jax.pure_callback(
        lambda grams: tables.rows(np.asarray(grams)),
        jax.ShapeDtypeStruct((len(ids), *engram.shape), jnp.uint32),
        jnp.where(position[:, None] < jnp.arange(engram.longest), -1, clamped[earlier]),
        vmap_method="sequential",
    )


def _checked_replay(
    kind: str, by_layer: Mapping[int, ArrayLike] | None, rows: int, widths: Mapping[int, int | None]
) -> dict[int, Array]:
    """Returns the experts or picks to replay as arrays, after checking their layers and shapes."""
    arrays = {layer: jnp.asarray(array) for layer, array in (by_layer or {}).items()}
    for layer, array in arrays.items():
        if layer not in widths:
            raise ValueError(f"Layer {layer!r} has no {kind}; those that do are {[*widths]}.")
        if array.ndim != 2 or array.shape != (rows, widths[layer] or array.shape[1]):
            wanted = f"[{rows}, {widths[layer] or 'any'}]"
            raise ValueError(f"The {kind} of layer {layer} are {[*array.shape]}, not {wanted}.")
    return arrays


def _mask_to_indices(picked: Array, width: int) -> Array:
    """Converts a mask [T, entries] to each row's marked indices [T, width], padded with -1."""
    return jax.vmap(lambda row: jnp.flatnonzero(row, size=width, fill_value=-1))(picked)
