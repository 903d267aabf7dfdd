"""Describes the parameters that all families share, which differ only in their tensor names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.config.layers import Compression, Makes, ModelConfig
from dsv4_jax.families.tensors.spec import Cut, Form, ParamSpec, Shape, Storage, map_specs
from dsv4_jax.model.params import Indexer, Moe
from pallas_kernels.router.reference import Routing

# Each returns a `ParamSpec`, which takes the place of the parameter's own type in the pytree.
floats: Any = partial(ParamSpec, Form.FLOATS, Storage.F32)
gains: Any = partial(ParamSpec, Form.FLOATS, Storage.BF16, mean=1.0, spread=0.1)
embedding: Any = partial(ParamSpec, Form.EMBEDDING, Storage.BF16)
bf16: Any = partial(ParamSpec, Form.DENSE, Storage.BF16)
_expert_ids: Any = partial(ParamSpec, Form.EXPERT_IDS, Storage.INTEGER)
ABSENT: Any = None

# The options of attention's last matrix. Its dummy values are small, since random attention adds
# much the same to every token, which would skew routing.
ATTENTION_OUTPUT = {"spread": 0.25, "cut": Cut.TENSOR_BY_BLOCKS}


class FfnNames(NamedTuple):
    """Holds a family's names for the tensors of an FFN."""

    gate: str
    up: str
    down: str
    router_bias: str


def stored(config: ModelConfig, form: Form) -> Any:
    """Returns a `ParamSpec` constructor for matrices of `form`, in the release's format."""
    release = config.release
    storage = release.experts if form is Form.EXPERTS else release.dense
    return partial(ParamSpec, form, Storage[storage.upper()])


def query_up(config: ModelConfig, dense: Any, layers: list[str], name: str) -> Any:
    """Describes the matrix `name` that makes the queries. `dense` is as `stored` returns it.

    Kernels need whole scale blocks. So that it can be sharded, each group of its rows has its own
    FP8 scales, unless eight devices would each get whole blocks, or the release's must stay whole.
    """
    attention, release = config.attention, config.release
    rows = attention.heads * attention.query_dim
    whole = rows % (8 * release.block[0]) == 0
    groups = 1 if whole or release.whole_query_blocks else attention.output_groups
    parts = {name: (rows, attention.query_rank or config.hidden_size)}
    return dense("attn.wq_b", layers, parts, count=groups, cut=Cut.TENSOR)


def as_draft(head: Any) -> Any:
    """Prefixes a draft head's parameter names with "mtp.", to tell them from the backbone's."""
    return map_specs(lambda spec: replace(spec, name=f"mtp.{spec.name}"), head)


def makers(
    config: ModelConfig, compression: Compression, made: Makes, layers: list[str], suffix: str
) -> list[str]:
    """Returns the name prefixes of those `layers` that make `made`, each followed by `suffix`."""
    return [layers[index] + suffix for index in config.makers(compression, made)]


def indexer(
    config: ModelConfig, compression: Compression, layers: list[str], **keys: Any
) -> Indexer:
    """Describes the indexers of the layers that have `compression`.

    `layers` are the name prefixes of each layer's attention. `keys` has the `compressor` or the
    `projection` that makes the index keys.
    """
    selection = compression.selection
    assert selection
    prefixes = makers(config, compression, Makes.PICKS, layers, "indexer.")
    queries = selection.heads * selection.head_dim, config.attention.query_rank
    weights = selection.heads, config.hidden_size
    owner = f"{compression.name}.indexer"
    return Indexer(
        compressor=keys.get("compressor"),
        projection=keys.get("projection"),
        query_up=stored(config, Form.DENSE)(f"{owner}.wq_b", prefixes, {"wq_b.weight": queries}),
        head_weights=bf16(f"{owner}.weights_proj", prefixes, {"weights_proj.weight": weights}),
    )


def ffn_parts(
    names: FfnNames, owner: str, hidden: int, width: int
) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Returns the `parts` of the joined gate and up projections, and of the down projection."""
    gate, up, down = (f"{owner}{name}.weight" for name in (names.gate, names.up, names.down))
    return {gate: (width, hidden), up: (width, hidden)}, {down: (hidden, width)}


def moe(config: ModelConfig, prefixes: Sequence[str], names: FfnNames) -> Moe | None:
    """Describes the MoE layers, if there are any. `prefixes` name every layer's FFN, MoE or not."""
    if not (mixtures := config.mixtures):
        return None
    layers, hidden = [prefixes[index] for index in mixtures], config.hidden_size
    ffn, hashed = next(iter(mixtures.values())), np.array([x.hashed for x in mixtures.values()])
    with_table: list[str | None] = [layers[index] for index in np.flatnonzero(hashed)]
    biased = ffn.scoring != "softmax"
    with_bias = [prefix if biased and prefix not in with_table else None for prefix in layers]
    table_of_layer: Any = np.where(hashed, hashed.cumsum() - 1, -1).astype(np.int32)
    table: dict[str, Shape] = {"gate.tid2eid": (config.vocab_size, ffn.experts_per_token)}
    bias = {f"gate.{names.router_bias}": (ffn.experts,)}
    shared = stored(config, Form.DENSE) if ffn.shared_width else lambda *_: None
    experts = partial(stored(config, Form.EXPERTS), count=ffn.experts, cut=Cut.EXPERTS)
    gate_up, down = ffn_parts(names, "experts.{}.", hidden, ffn.width)
    shared_gate_up, shared_down = ffn_parts(names, "shared_experts.", hidden, ffn.shared_width)
    return Moe(
        router=bf16("ffn.gate.weight", layers, {"gate.weight": (ffn.experts, hidden)}),
        routing=Routing(
            bias=floats("ffn.gate.bias", with_bias, bias, spread=0.005 * biased),
            tables=_expert_ids("ffn.gate.tid2eid", with_table or [None], table, count=ffn.experts),
            table_of_layer=table_of_layer,
        ),
        gate_up=experts("ffn.experts.w1_w3", layers, gate_up),
        down=experts("ffn.experts.w2", layers, down),
        shared_gate_up=shared("ffn.shared_experts.w1_w3", layers, shared_gate_up),
        shared_down=shared("ffn.shared_experts.w2", layers, shared_down),
    )
