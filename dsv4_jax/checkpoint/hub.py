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
    """A folder, named for the commit, with those of `names` that the repository has."""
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
    """The file that `name` stands for: itself, or that of a folder or a hub id."""
    path = Path(name).expanduser()
    if path.exists():
        return path / files.TOKENIZER_FILE if path.is_dir() else path
    if path.suffix == ".json" or str(name).startswith((".", "/", "~")):
        raise CheckpointError(f"The tokenizer {name} does not exist.")
    return download(str(name), files.TEXT_FILES) / files.TOKENIZER_FILE


def find_tokenizer(name: str | None, checkpoint_folder: Path | None) -> Tokenizer | None:
    """The tokenizer at `name` (a file, a folder or a hub id), else the checkpoint's, if any."""
    if name is None:
        own = checkpoint_folder and checkpoint_folder / files.TOKENIZER_FILE
        return Tokenizer(own) if own and own.exists() else None
    return Tokenizer(tokenizer_file(name))
