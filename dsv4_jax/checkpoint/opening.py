"""Works out what a model's name stands for."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsv4_jax.checkpoint import hub
from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.converted.manifest import is_converted, read_manifest
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import CONFIG_FILE, QUANTIZATION_FILE, read_json
from dsv4_jax.checkpoint.generation import read_generation
from dsv4_jax.config.layers import ModelConfig, Mtp
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.registry import PRESETS, naming_of, overridden, parse_config

NANO_FOLDER = Path(__file__).parents[1] / "nano"
LOAD_FORMATS = ("auto", "safetensors", "orbax", "dummy")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    load_format: str = "auto",
    hf_overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    speculation: Speculation | None = None,
    revision: str | None = None,
    generation_config: str = "auto",
    override_generation_config: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Reads the config of "nano", a folder, a hub id or a preset. No device is touched."""
    if load_format not in LOAD_FORMATS:
        raise CheckpointError(f"load_format is {load_format!r}; expected one of {LOAD_FORMATS}.")
    if not isinstance(hf_overrides, Mapping | None):
        raise CheckpointError(f"hf_overrides is {hf_overrides!r}; expected a dict of config keys.")
    dummy_seed = seed if load_format == "dummy" else None
    folder, repo = _locate(os.fspath(model), revision)
    manifest = None
    if folder:
        # First, since a later release's config may be one that this release cannot read.
        if load_format == "orbax" or (load_format == "auto" and is_converted(folder)):
            manifest = read_manifest(folder)
        values, source = _read_config(folder), str(folder / CONFIG_FILE)
    elif dummy_seed is None:
        raise CheckpointError(
            f'{model} is a preset, which has no weights. Pass load_format="dummy", a folder, or a '
            "hub id such as deepseek-ai/DeepSeek-V4-Flash."
        )
    else:
        values, source = PRESETS[str(model)], str(model)
    config = parse_config(values, source, hf_overrides, speculation)
    if isinstance(config.draft, Mtp) and dummy_seed is None and values.get("dspark_block_size"):
        raise CheckpointError(f'{source} has a DSpark head, not MTP. Use the method "dspark".')
    if manifest:
        manifest.check_fit(config.backbone)
    generation = read_generation(folder, generation_config, override_generation_config)
    config = _with_end_tokens(config, generation.eos_token_ids)
    overrides = overridden({}, hf_overrides or {})
    shortened = "num_hidden_layers" in overrides
    described = (
        config,
        overridden(values, overrides),
        naming_of(config, values.get("num_hidden_layers")),
    )
    return Checkpoint(
        *described, folder, repo, dummy_seed, shortened, manifest, generation.sampling
    )


def _with_end_tokens(config: ModelConfig, further: tuple[int, ...]) -> ModelConfig:
    """Adds end tokens after those of config.json. One outside the vocabulary is never drawn."""
    possible = [token for token in further if 0 <= token < config.vocab_size]
    return replace(config, eos_token_ids=tuple(dict.fromkeys([*config.eos_token_ids, *possible])))


def _read_config(folder: Path) -> dict[str, Any]:
    values, beside = read_json(folder / CONFIG_FILE), folder / QUANTIZATION_FILE
    if values.get("quantization_config") or not beside.exists():
        return values
    match read_json(beside):
        case {"quantization": {"quant_algo": "NVFP4" | "MIXED_PRECISION" as algorithm}}:
            declared = {"quant_method": "modelopt", "quant_algo": algorithm}
            return values | {"quantization_config": declared}
    raise CheckpointError(f'{beside}: "quantization" must have the "quant_algo" NVFP4.')


def _locate(model: str, revision: str | None) -> tuple[Path | None, str | None]:
    """Returns the model's folder (None for a preset), and its hub id if it came from the hub."""
    path = Path(os.path.expanduser(model))
    if model == "nano":
        return NANO_FOLDER, None
    if model and path.is_dir():
        return path, None
    if model in PRESETS:
        return None, None
    if path.is_file():
        raise CheckpointError(f"{model} is a file. Pass the folder that holds {CONFIG_FILE}.")
    if _HUB_ID.fullmatch(model):
        return hub.download(model, hub.SMALL_FILES, revision), model
    names = ", ".join(["nano", *PRESETS])
    raise CheckpointError(f"{model!r} is not a folder, a hub id (owner/name) or one of: {names}.")
