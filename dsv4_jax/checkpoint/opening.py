"""Works out what a model's name stands for, and reads its config and generation config."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsv4_jax.checkpoint import files, hub
from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.converted.manifest import is_converted, read_manifest
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import CONFIG_FILE, GENERATION_FILE, QUANTIZATION_FILE, read_json
from dsv4_jax.config.fields import is_whole
from dsv4_jax.config.layers import Mtp
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.registry import PRESETS, naming_of, overridden, parse_config
from dsv4_jax.sampling.params import SamplingParams

NANO_FOLDER = Path(__file__).parents[1] / "nano"
LOAD_FORMATS = ("auto", "safetensors", "orbax", "dummy")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# The keys that vLLM takes from generation_config.json, and their names in `SamplingParams`.
SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "skip_special_tokens": "skip_special_tokens",
}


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
    end_tokens, sampling = _read_generation(folder, generation_config, override_generation_config)
    # They follow those of config.json. One outside the vocabulary is never drawn.
    possible = [token for token in end_tokens if 0 <= token < config.vocab_size]
    config = replace(config, eos_token_ids=tuple(dict.fromkeys([*config.eos_token_ids, *possible])))
    overrides = overridden({}, hf_overrides or {})
    shortened = "num_hidden_layers" in overrides
    naming = naming_of(config, values.get("num_hidden_layers"))
    values = overridden(values, overrides)
    return Checkpoint(
        config, values, naming, folder, repo, dummy_seed, shortened, manifest, sampling
    )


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


def _read_generation(
    model_folder: Path | None, choice: str, overrides: Mapping[str, Any] | None
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Returns the further end tokens, and the defaults for the keywords of `SamplingParams`.

    `choice` is "auto" or "vllm" for the model's generation_config.json, or else a folder. As in
    vLLM, "vllm" leaves out the file's sampling values, but its end tokens still count.
    """
    file, overrides = _generation_file(model_folder, choice), overrides or {}
    values = read_json(file) if file else {}
    if unknown := [key for key in overrides if key not in SAMPLING_KEYS]:
        raise CheckpointError(
            f"override_generation_config sets {unknown[0]!r}, which has no effect. The keys that "
            f"do are {', '.join(SAMPLING_KEYS)}."
        )
    stored = {} if choice == "vllm" else values
    _sampling(overrides, "override_generation_config")  # so that its errors name it
    end_tokens = _end_tokens(values, file) + _end_token_of_tokenizer(model_folder)
    return end_tokens, _sampling({**stored, **overrides}, file)


def _generation_file(model_folder: Path | None, choice: str) -> Path | None:
    if choice in ("auto", "vllm"):
        file = model_folder and model_folder / GENERATION_FILE
        return file if file and (file.exists() or file.is_symlink()) else None
    path = Path(choice).expanduser()
    if not (choice and path.exists()):
        raise CheckpointError(
            f'generation_config is {choice!r}; expected "auto", "vllm" or a folder that holds '
            f"{GENERATION_FILE}."
        )
    return path / GENERATION_FILE if path.is_dir() else path


def _end_tokens(values: Mapping[str, Any], file: Path | None) -> tuple[int, ...]:
    listed = values.get("eos_token_id")
    tokens = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if not all(map(is_whole, tokens)):
        raise CheckpointError(f'{file}: "eos_token_id" is {listed!r}; expected token ids.')
    return tuple(map(int, tokens))


def _end_token_of_tokenizer(folder: Path | None) -> tuple[int, ...]:
    """Finds the id of the tokenizer's `eos_token`, which a fine-tune may name nowhere else."""
    paths = [folder / x for x in (files.TOKENIZER_CONFIG_FILE, files.TOKENIZER_FILE) if folder]
    if not (paths and all(path.exists() for path in paths)):
        return ()
    named = read_json(paths[0]).get("eos_token")
    spelling = named.get("content") if isinstance(named, dict) else named
    added = (spelling and read_json(paths[1]).get("added_tokens")) or ()
    return tuple(token["id"] for token in added if token["content"] == spelling)


def _sampling(values: Mapping[str, Any], source: object) -> dict[str, Any]:
    given = [key for key in SAMPLING_KEYS if values.get(key) is not None]
    keywords = {SAMPLING_KEYS[key]: values[key] for key in given}
    for name in keywords.keys() & {"top_k", "max_tokens"}:  # JSON writers may spell 20 as 20.0
        keywords[name] = int(keywords[name]) if is_whole(keywords[name]) else keywords[name]
    try:
        SamplingParams(**keywords)
    except ValueError as error:
        raise CheckpointError(f"{source}: {error}") from None
    return keywords
