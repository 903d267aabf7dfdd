"""Fetches files from the Hugging Face hub into its usual cache, and finds a model's tokenizer."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from dsv4_jax.checkpoint import files
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import CONFIG_FILE, QUANTIZATION_FILE, TEXT_FILES, TOKENIZER_FILE
from dsv4_jax.text.tokenizer import Tokenizer

SMALL_FILES = CONFIG_FILE, QUANTIZATION_FILE, files.INDEX_FILE, files.MANIFEST_FILE, *TEXT_FILES


def download(repo: str, names: Sequence[str], revision: str | None = None) -> Path:
    """Fetches those of `names` that exist, and returns their folder, named for the commit."""
    import huggingface_hub  # slow to import, and a local model does without it

    try:
        folder = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=[*names])
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        pinned = f" at revision {revision}" if revision else ""
        cause = f"is not a folder, and cannot be fetched from the Hugging Face hub{pinned}"
        raise CheckpointError(f"{repo} {cause}: {error}") from error
    return Path(folder)


def tokenizer_file(name: str) -> Path:
    """Returns the tokenizer.json that `name` stands for. It is a file, a folder or a hub id."""
    path = Path(name).expanduser()
    if path.exists():
        return path / TOKENIZER_FILE if path.is_dir() else path
    if path.suffix == ".json" or str(name).startswith((".", "/", "~")):
        raise CheckpointError(f"The tokenizer {name} does not exist.")
    return download(str(name), TEXT_FILES) / TOKENIZER_FILE


def find_tokenizer(name: str | None, checkpoint_folder: Path | None) -> Tokenizer | None:
    """Loads the tokenizer at `name` (a file, folder or hub id), else the checkpoint's, if any."""
    if name is None:
        file = checkpoint_folder and checkpoint_folder / TOKENIZER_FILE
        return Tokenizer(file) if file and file.exists() else None
    return Tokenizer(tokenizer_file(name))


def tokenizer_digest(file: Path) -> str:
    """Digests the ids and the merges, which stay the same however the file is saved again."""
    try:
        content = files.read_json(file)
        added = {token["content"]: token["id"] for token in content.get("added_tokens") or ()}
        model = content["model"]
        merges = [x if isinstance(x, str) else " ".join(x) for x in model.get("merges", ())]
        described = json.dumps([model["vocab"] | added, merges], sort_keys=True)
    except (CheckpointError, KeyError, TypeError, AttributeError):
        return "unreadable"  # whoever needs the tokenizer itself says what is wrong with it
    return hashlib.sha256(described.encode()).hexdigest()


def folder_digest(folder: Path | None) -> str | None:
    """Returns the digest of a checkpoint's tokenizer, or None if it has none."""
    file = folder and folder / TOKENIZER_FILE
    return tokenizer_digest(file) if file and file.exists() else None


def check_same_tokenizer(folder: Path | None, loaded: str | None, named: str | None) -> None:
    """Refuses an update whose tokenizer is neither the loaded checkpoint's nor the named one."""
    digest = folder_digest(folder)
    if digest in (None, loaded) or not (loaded or named):
        return
    if not (named and digest == tokenizer_digest(tokenizer_file(named))):
        raise CheckpointError(
            f"{folder} has another tokenizer than the loaded model: its {TOKENIZER_FILE} has other "
            "tokens, ids or merges, or is damaged. Load it afresh instead."
        )
