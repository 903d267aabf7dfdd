"""Lists the matrices that an adapter may change, under the module names that PEFT gives them."""

import functools
import re
from collections.abc import Mapping

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Shape

# PEFT names modules as transformers does, which for V4 is not as the publisher does.
_RENAMES = {
    "attn": "self_attn",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "ffn": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}


@functools.cache
def adaptable(config: ModelConfig) -> Mapping[str, Mapping[str, ParamSpec]]:
    """Returns the dense projections of attention and the FFNs, by their fields in `Params`."""
    params, found = describe_params(config.backbone), {}
    for sublayer in ("attention", "moe", "mlp"):
        fields = dict(vars(weights)) if (weights := getattr(params, sublayer)) else {}
        if heads := fields.get("heads"):
            fields |= vars(heads)
        found[sublayer] = {
            name: spec
            for name, spec in fields.items()
            if getattr(spec, "form", None) in (Form.DENSE, Form.GROUPS) and name != "router"
        }
    return {sublayer: specs for sublayer, specs in found.items() if specs}


def modules_of(spec: ParamSpec, part: str) -> list[str]:
    """Returns the module that holds one of a matrix's parts, in each of its layers."""
    names = (re.sub(r"^model\.|\.weight$", "", f"{prefix}{part}") for prefix in spec.prefixes)
    return [".".join(["model", *(_RENAMES.get(x, x) for x in name.split("."))]) for name in names]


@functools.cache
def module_shapes(config: ModelConfig) -> Mapping[str, Shape]:
    """Returns the shape [out, in] of every module that an adapter may change."""
    return {
        module: shape
        for specs in adaptable(config).values()
        for spec in specs.values()
        for part, shape in spec.parts.items()
        for module in modules_of(spec, part)
    }


def not_adaptable(config: ModelConfig, name: str) -> str:
    """Says why `name` is refused, and what could stand in its place."""
    kinds = dict.fromkeys(module.split(".", 3)[3] for module in module_shapes(config))
    return (
        f"{name} cannot be adapted in this model. Adapters may change only these modules of "
        f"model.layers.0 to {len(config.layers) - 1}, where a layer has them: {', '.join(kinds)}."
    )
