"""Fetches files from the Hugging Face hub into its usual cache."""

from collections.abc import Sequence
from pathlib import Path

from dsv4_jax.checkpoint import files
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.text.tokenizer import Tokenizer

SMALL_FILES = (
    files.CONFIG_FILE,
    files.QUANTIZATION_FILE,
    files.INDEX_FILE,
    files.MANIFEST_FILE,
    *files.TEXT_FILES,
)


def download(repo: str, names: Sequence[str], revision: str | None = None) -> Path:
    """Fetches those of `names` that exist, and returns their folder, named for the commit."""
    import huggingface_hub  # slow to import, and a local model does without it

    try:
        folder = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=[*names])
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        pinned = f" at revision {revision}" if revision else ""
        raise CheckpointError(
            f"{repo} is not a folder, and cannot be fetched from the Hugging Face hub{pinned}: "
            f"{error}"
        ) from error
    return Path(folder)


def tokenizer_file(name: str) -> Path:
    """Returns the tokenizer.json that `name` stands for. It is a file, a folder or a hub id."""
    path = Path(name).expanduser()
    if path.exists():
        return path / files.TOKENIZER_FILE if path.is_dir() else path
    if path.suffix == ".json" or str(name).startswith((".", "/", "~")):
        raise CheckpointError(f"The tokenizer {name} does not exist.")
    return download(str(name), files.TEXT_FILES) / files.TOKENIZER_FILE


def find_tokenizer(name: str | None, checkpoint_folder: Path | None) -> Tokenizer | None:
    """Loads the tokenizer at `name` (a file, folder or hub id), else the checkpoint's, if any."""
    if name is None:
        file = checkpoint_folder and checkpoint_folder / files.TOKENIZER_FILE
        return Tokenizer(file) if file and file.exists() else None
    return Tokenizer(tokenizer_file(name))
