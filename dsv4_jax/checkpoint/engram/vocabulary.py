"""Builds Engram's token map: tokens that differ only in case, accents or spaces share an id."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Regex, normalizers

from dsv4_jax.checkpoint import hub
from dsv4_jax.checkpoint.engram.tables import EngramTables
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import TOKENIZER_FILE
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.text_files import decode_text

# Stands for a lone space while the ends are trimmed. DeepSeek chose it, so it is part of the map.
_KEPT_SPACE = "\ue000"


def find_token_map(
    config: ModelConfig, folder: Path, tokenizer: str | None, loaded: EngramTables | None
) -> np.ndarray:
    """Returns the compressed id of each token id.

    The folder's own tokenizer comes first, since the tables were trained with it. Without one, the
    map is that of `loaded`, or else of `tokenizer`.
    """
    assert config.engram
    if not (file := folder / TOKENIZER_FILE).exists():
        if loaded:
            return loaded.token_map
        if tokenizer is None:
            raise CheckpointError(
                f"{file} is missing, and Engram needs it to find its rows. Add it, or pass the "
                "model's `tokenizer`."
            )
        file = hub.tokenizer_file(tokenizer)
    return _read_token_map(file, config.vocab_size, config.engram.compressed_vocab_size)


def _read_token_map(file: Path, vocab_size: int, compressed_size: int) -> np.ndarray:
    """Returns int64 [at least `vocab_size`]. Ids that the tokenizer never reaches map to 0."""
    try:
        tokenizer = _ready(tokenizers.Tokenizer.from_str(decode_text(file.read_bytes(), file)))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{file} is not a readable tokenizer: {error}") from error
    tokens = range(max(tokenizer.get_vocab().values()) + 1)  # get_vocab_size counts some twice
    texts = [tokenizer.decode([token], skip_special_tokens=False) for token in tokens]
    keys = [
        tokenizer.id_to_token(token) if "\ufffd" in text else plain or text
        for token, text, plain in zip(tokens, texts, _normalized(texts), strict=True)
    ]
    ids = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    if len(ids) != compressed_size:
        raise CheckpointError(
            f"{file} is not the tokenizer of these Engram tables: its tokens compress to "
            f"{len(ids):,} ids, but engram_compressed_vocab_size is {compressed_size:,}."
        )
    return np.array([ids[key] for key in keys] + [0] * (vocab_size - len(keys)), np.int64)


def _normalized(texts: Sequence[str]) -> list[str]:
    """Normalises `texts` by the Unicode tables of `tokenizers`, which differ from Python's.

    From version 1.0 on, the library runs a normaliser only inside a tokenizer, so this builds one
    whose ids are the bytes of the text.
    """
    each_byte = {f"<0x{byte:02X}>": byte for byte in range(256)}
    speller: Any = tokenizers.Tokenizer(tokenizers.models.BPE(each_byte, [], byte_fallback=True))
    folding = normalizers.NFKC, normalizers.NFD, normalizers.StripAccents, normalizers.Lowercase
    speller.normalizer = normalizers.Sequence(
        [
            *(step() for step in folding),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
            normalizers.Replace(Regex(r"\A \z"), _KEPT_SPACE),
            normalizers.Strip(),
        ]
    )
    encode = _ready(speller).encode
    return [bytes(encode(text).ids).decode().replace(_KEPT_SPACE, " ") for text in texts]


def _ready(tokenizer: Any) -> Any:
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0 on
