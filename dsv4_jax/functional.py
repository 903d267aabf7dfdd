"""Exposes the model as a pure function of its parameters, for `jax.jit`, `vmap` and `grad`.

model, params = functional.load("nano")
logits = jax.jit(functional.forward)(model, params, tokens).logits
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from dsv4_jax.checkpoint.engram import EngramTables
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model import embedding, sequence
from dsv4_jax.model.params import Params
from dsv4_jax.model.replay import choice_widths
from dsv4_jax.model.rounding import EXACT, Rounding
from dsv4_jax.runtime import jax_setup
from pallas_kernels.formats.weights import Fp8, Plain, Split, Tiled

__all__ = ["Model", "Output", "Rounding", "forward", "load"]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Model:
    """Holds everything about a model that is not learnt.

    It is a pytree with no leaves, so any JAX transformation accepts it as an argument.
    """

    config: ModelConfig
    _hashing: Mapping[str, np.ndarray]  # integers, which `grad` would refuse among the parameters
    _engram_tables: EngramTables | None = None


class Output(NamedTuple):
    """Holds what `forward` returns. Row t is token t's; dicts are by layer, as in a `Trace`."""

    logits: Array  # [T, V]
    experts: dict[int, Array]  # [T, k]
    picks: dict[int, Array]  # [T, top_k, or as wide as a replay], ascending, then -1
    index_scores: dict[int, Array]  # [T, entries]; -inf where the row does not see the entry
    hidden_states: dict[int, Array]  # [T, streams, D]


class Dequantized(Plain):
    """Holds a float32 matrix whose input the engine would round through FP8."""

    group: int = struct.field(pytree_node=False)

    @property
    def input_group(self) -> int:
        return self.group


def load(
    model: str | os.PathLike[str] = "nano",
    *,
    tokenizer: str | None = None,
    revision: str | None = None,
    load_format: str = "auto",
    hf_overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> tuple[Model, Params]:
    """Loads a model and its float32 parameters. The arguments mean what they do for `LLM`."""
    jax_setup.use_compilation_cache()
    checkpoint = open_checkpoint(
        model, load_format=load_format, hf_overrides=hf_overrides, seed=seed, revision=revision
    )
    engram_tables = checkpoint.engram_tables(tokenizer)
    params = jax.jit(expand)(checkpoint.load(jnp.float32))
    names = ("tables", "table_of_layer") if params.moe else ()
    hashing = {name: getattr(params.moe.routing, name) for name in names}
    static = Model(checkpoint.config, jax.device_get(hashing), engram_tables)
    return static, _with_routing(params, dict.fromkeys(hashing))


def forward(
    model: Model,
    params: Params,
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
    params = _with_routing(params, jax.tree.map(jnp.asarray, model._hashing))
    inner = sequence.sequence_model(config, rounding)
    with jax.default_matmul_precision("highest"):
        streams = rounding.of_activation(embedding.embed(inner, params, ids))
        lookups = _engram_rows(model, ids)
        streams, traces = sequence.forward(inner, params, streams, ids, lookups, **forced)
        logits = embedding.logits(inner, params, streams)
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


def expand(params: Params) -> Params:
    """Returns the parameters with every packed matrix expanded exactly to float32."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Split):
            return Plain(jax.vmap(leaf.expand)(jnp.arange(len(leaf.terms))))
        if isinstance(leaf, Plain | Fp8 | Tiled):
            group = leaf.input_group
            return Dequantized(leaf.expand(), group) if group else Plain(leaf.expand())
        return leaf

    return jax.tree.map(plain, params, is_leaf=lambda node: hasattr(node, "expand"))


def _engram_rows(model: Model, ids: Array) -> Array | None:
    """Looks up each token's n-grams by a host callback, since Engram's tables stay on the host."""
    if not (tables := model._engram_tables) or not (engram := model.config.engram):
        return None
    earlier = jnp.arange(len(ids))[:, None] - jnp.arange(engram.longest)
    clamped = jnp.clip(ids.astype(jnp.int32), 0, model.config.vocab_size - 1)
    return jax.pure_callback(
        lambda grams: tables.rows(np.asarray(grams)),
        jax.ShapeDtypeStruct((len(ids), *engram.shape), jnp.uint32),
        jnp.where(earlier < 0, -1, clamped[earlier]),
        vmap_method="sequential",
    )


def _with_routing(params: Params, fields: Mapping[str, Any]) -> Params:
    if not params.moe:
        return params
    return params.replace(moe=params.moe.replace(routing=params.moe.routing.replace(**fields)))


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
