"""Reads and writes adapters in PEFT's folders."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dsv4_jax.checkpoint.adapters.adapter import Adapter, Factors, check_adapter
from dsv4_jax.checkpoint.adapters.modules import not_adaptable
from dsv4_jax.checkpoint.files import Tensor, read_header, read_json
from dsv4_jax.checkpoint.writer import new_folder, write_json, write_safetensors
from dsv4_jax.config.checks import check, check_number
from dsv4_jax.config.layers import ModelConfig

CONFIG_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"(?:{re.escape(_PREFIX)})?(.+)\.lora_([AB])\.weight")
_FLOATS = "F64", "F32", "F16", "BF16"
# With any of these, PEFT computes something other than a plain low-rank term.
_VARIANTS = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
    *("target_parameters", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config"),
)
# These ways to start an adapter also change the base weights, which the folder does not hold.
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga|astra", re.IGNORECASE)


def read_adapter(
    config: ModelConfig, path: str | os.PathLike[str], max_rank: int | None = None
) -> Adapter:
    """Reads an adapter as float32 on the host. No values are read until all else is checked."""
    folder = Path(path).expanduser()
    for name in (CONFIG_FILE, TENSORS_FILE):
        if not os.path.isfile(folder / name):
            raise ValueError(f"{folder} has no {name}, so it is not one of PEFT's folders.")
    options = read_json(folder / CONFIG_FILE)
    _check_options(options)
    factors = _paired(config, read_header(folder / TENSORS_FILE))
    alphas = {module: _by_pattern(options, "lora_alpha", "alpha", module) for module in factors}
    stored = Adapter(factors, tuple(alphas.items()), bool(options.get("use_rslora")))
    check_adapter(config, stored, max_rank)
    for module, (a, _) in factors.items():
        if a.shape[0] != (rank := _by_pattern(options, "r", "rank", module)):
            raise ValueError(f"{module} has rank {a.shape[0]}, but {CONFIG_FILE} says {rank}.")
    return jax.tree.map(lambda tensor: tensor.read().astype(np.float32), stored)


def write_adapter(adapter: Adapter, path: str | os.PathLike[str]) -> None:
    """Writes an adapter in float32. The folder must be new or empty."""
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": np.ascontiguousarray(values, np.float32)
        for module, factors in adapter.factors.items()
        for letter, values in zip("AB", factors, strict=True)
    }
    options: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": list(adapter.factors),
        "use_rslora": adapter.use_rslora,
    }
    options["r"], options["rank_pattern"] = _as_pattern(adapter.ranks)
    options["lora_alpha"], options["alpha_pattern"] = _as_pattern(dict(adapter.alphas))
    with new_folder(path) as folder:
        write_safetensors(folder / TENSORS_FILE, tensors)
        write_json(folder / CONFIG_FILE, options)


def _check_options(options: Mapping[str, Any]) -> None:
    if (kind := options.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"{CONFIG_FILE} has peft_type {kind!r}, and only LORA is supported.")
    refused = [name for name in _VARIANTS if options.get(name)]
    refused += ["bias"] * (options.get("bias") not in (None, "none"))
    refused += ["init_lora_weights"] * bool(
        _CHANGES_THE_BASE.match(str(options.get("init_lora_weights")))
    )
    if refused:
        raise ValueError(
            f"{CONFIG_FILE} sets {refused[0]} to {options[refused[0]]!r}, which is not supported. "
            "An adapter must be plain LoRA or rsLoRA, on unchanged base weights."
        )
    check("use_rslora", options.get("use_rslora"), bool | None)


def _paired(config: ModelConfig, tensors: list[Any]) -> dict[str, Factors]:
    found: dict[tuple[str, str], Tensor] = {}
    for tensor in tensors:
        if not (match := _FACTOR.fullmatch(tensor.name)):
            raise ValueError(not_adaptable(config, tensor.name))
        if tensor.dtype not in _FLOATS:
            raise tensor.error(f"is {tensor.dtype}, not one of {', '.join(_FLOATS)}")
        found[match[1], match[2]] = tensor
    modules = sorted({module for module, _ in found})
    if missing := [(x, letter) for x in modules for letter in "AB" if (x, letter) not in found]:
        raise ValueError("{} has no lora_{} in {}.".format(*missing[0], TENSORS_FILE))
    return {module: Factors(found[module, "A"], found[module, "B"]) for module in modules}


def _by_pattern(options: Mapping[str, Any], default: str, kind: str, module: str) -> float:
    """Returns a module's rank or alpha: that of the first pattern that ends its name, if any."""
    name, value = default, options.get(default, 8)  # PEFT's default for both
    patterns = options.get(f"{kind}_pattern") or {}
    check(f"{kind}_pattern", patterns, dict[str, Any])
    try:
        matching = [key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)]
    except re.error as error:
        raise ValueError(f"{kind}_pattern has a bad regular expression: {error}.") from None
    if matching:
        name, value = f"{kind}_pattern[{matching[0]!r}]", patterns[matching[0]]
    check_number(name, value, -math.inf, math.inf, "()")
    return value


def _as_pattern(by_module: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the commonest value, and a pattern for the modules that have another."""
    ((usual, _),) = Counter(by_module.values()).most_common(1)
    return usual, {module: value for module, value in by_module.items() if value != usual}
