"""Reads `generation_config.json`: further end tokens, and the defaults for sampling."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import (
    GENERATION_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    read_json,
)
from dsv4_jax.config.fields import is_whole
from dsv4_jax.sampling.params import SamplingParams

# The keys that vLLM takes from the file, and the field of `SamplingParams` that each one sets.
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


class Generation(NamedTuple):
    eos_token_ids: tuple[int, ...]
    sampling: dict[str, Any]  # keywords of `SamplingParams`


def read_generation(
    model_folder: Path | None, choice: str = "auto", overrides: Mapping[str, Any] | None = None
) -> Generation:
    """Reads the file that `choice` names: "auto" or "vllm" for the model's, or else a folder.

    As in vLLM, "vllm" leaves out the file's sampling values, but its end tokens still count.
    """
    file = _find(model_folder, choice)
    values = read_json(file) if file else {}
    if unknown := [key for key in overrides or () if key not in SAMPLING_KEYS]:
        raise CheckpointError(
            f"override_generation_config sets {unknown[0]!r}, which has no effect. The keys that "
            f"do are {', '.join(SAMPLING_KEYS)}."
        )
    stored = {} if choice == "vllm" else values
    _sampling(overrides or {}, "override_generation_config")  # so that its errors name it
    end_tokens = _end_tokens(values, file) + _end_token_of_tokenizer(model_folder)
    return Generation(end_tokens, _sampling({**stored, **(overrides or {})}, file))


def _find(model_folder: Path | None, choice: str) -> Path | None:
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
    files = [folder / name for name in (TOKENIZER_CONFIG_FILE, TOKENIZER_FILE) if folder]
    if not (files and all(file.exists() for file in files)):
        return ()
    named = read_json(files[0]).get("eos_token")
    spelling = named.get("content") if isinstance(named, dict) else named
    added = (spelling and read_json(files[1]).get("added_tokens")) or ()
    return tuple(token["id"] for token in added if token["content"] == spelling)


def _sampling(values: Mapping[str, Any], source: object) -> dict[str, Any]:
    keywords = {
        name: values[key] for key, name in SAMPLING_KEYS.items() if values.get(key) is not None
    }
    for name in keywords.keys() & {"top_k", "max_tokens"}:  # JSON writers may spell 20 as 20.0
        keywords[name] = int(keywords[name]) if is_whole(keywords[name]) else keywords[name]
    try:
        SamplingParams(**keywords)
    except ValueError as error:
        raise CheckpointError(f"{source}: {error}") from None
    return keywords
