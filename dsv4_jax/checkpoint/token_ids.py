"""Tells whether two tokenizers give their tokens the same ids."""

import hashlib
import json
from pathlib import Path

from dsv4_jax.checkpoint import hub
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import TOKENIZER_FILE, read_json


def tokenizer_digest(file: Path) -> str:
    """Digests the ids and the merges, which stay the same however the file is saved again."""
    try:
        content = read_json(file)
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
    if not (named and digest == tokenizer_digest(hub.tokenizer_file(named))):
        raise CheckpointError(
            f"{folder} has another tokenizer than the loaded model: its {TOKENIZER_FILE} has other "
            "tokens, ids or merges, or is damaged. Load it afresh instead."
        )
