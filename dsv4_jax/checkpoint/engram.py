"""Keeps Engram's tables on the host, and looks up the rows of n-grams in them.

The tables come from a release, a converted folder, an update or a seed. Only the rows that a step
needs go to the device.
"""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from tokenizers import Regex, normalizers

from dsv4_jax.checkpoint import hub
from dsv4_jax.checkpoint.dummy import fp8_codes, fp8_exponent
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import TOKENIZER_FILE
from dsv4_jax.checkpoint.inventory import Inventory, check_type
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.families.tensors.deepseek_names import table_names, table_tensors
from dsv4_jax.families.tensors.dtypes import DTYPES

_SEED_STEP = 10007  # a layer's multipliers are drawn with this times its index as the seed

TOKEN_MAP = "engram.token_map"

# A lookup waits on memory or on the disk, so each thread takes this many tokens of a long one.
_TOKENS_A_TASK = 512

_DUMMY_BYTES = 128 << 20  # far more than a processor's caches hold

# Stands for a lone space while the ends are trimmed. DeepSeek chose it, so it is part of the map.
_KEPT_SPACE = "\ue000"


class Addresses:
    """Maps n-grams to rows. Each column (an n-gram length and head) owns a prime number of rows."""

    def __init__(self, config: ModelConfig, token_map: np.ndarray) -> None:
        engram, layers = config.engram, config.engram_layers
        assert engram
        primes = np.fromiter(_primes(engram.least_prime), np.int64, len(layers) * engram.columns)
        self.primes = primes.reshape(len(layers), engram.longest - 1, engram.heads)
        ends = primes.reshape(len(layers), -1).cumsum(axis=1)
        self.table_rows: list[int] = ends[:, -1].tolist()
        self._offsets = ends.reshape(self.primes.shape) - self.primes
        bound = (2**63 - 1) // engram.compressed_vocab_size // 2
        draws = (np.random.default_rng(_SEED_STEP * layer) for layer in layers)
        self.multipliers = np.stack([2 * x.integers(bound, size=engram.longest) + 1 for x in draws])
        self._ids = np.append(token_map, token_map[engram.pad_token])  # so that the id -1 pads

    def of(self, grams: np.ndarray) -> np.ndarray:
        """Maps token ids [T, longest], newest first, to int64 row numbers [T, layers, columns]."""
        # In NumPy, since the products take 63 bits.
        products = self._ids[grams][:, None] * self.multipliers
        hashes = np.bitwise_xor.accumulate(products, axis=-1)[..., 1:, None]
        rows = hashes % self.primes + self._offsets
        return rows.reshape(*rows.shape[:2], self.primes[0].size)


def _primes(least: int) -> Iterator[int]:
    for number in itertools.count(max(least, 2)):
        if (number % np.arange(2, math.isqrt(number) + 1)).all():
            yield number


class EngramTables:
    """Holds the tables (by released name) and the token map as `arrays`, which never change."""

    def __init__(self, config: ModelConfig, arrays: Mapping[str, np.ndarray]) -> None:
        self.config, self.arrays, self.token_map = config, arrays, arrays[TOKEN_MAP]
        self.addresses = Addresses(config, self.token_map)
        self._tables = [[arrays[x].view(np.uint8) for x in pair] for pair in table_names(config)]
        self._digest: bytes | None = None

    def rows(self, grams: np.ndarray) -> np.ndarray:
        """Looks up token ids [T, longest n-gram], giving uint32 [T, Engram layers, columns, words].

        Each n-gram runs back from its own token, with -1 before the start of the text. A row is its
        e4m3 codes and then its E8M0 scales, padded with zeros to a whole word.
        """
        numbers = self.addresses.of(grams)
        size = sum(part.shape[1] for part in self._tables[0])
        out = np.zeros((*numbers.shape, size + -size % 4), np.uint8)
        if len(out) <= _TOKENS_A_TASK:
            self._gather(numbers, out)
        else:
            cuts = range(_TOKENS_A_TASK, len(out), _TOKENS_A_TASK)
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._gather, np.split(numbers, cuts), np.split(out, cuts)))
        return out.view(np.uint32)

    def digest(self) -> bytes:
        """Returns a 32-byte digest of the tables and token map. The first call reads them all."""
        if self._digest is None:
            arrays = [self.token_map, *(part for table in self._tables for part in table)]
            with ThreadPoolExecutor() as pool:
                parts = pool.map(lambda array: xxhash.xxh3_128_digest(array.data), arrays)
                self._digest = hashlib.sha256(b"".join(parts)).digest()
        return self._digest

    def _gather(self, numbers: np.ndarray, out: np.ndarray) -> None:
        for layer, (codes, scales) in enumerate(self._tables):
            rows, width = numbers[:, layer] % len(codes), codes.shape[1]  # dummy tables are short
            out[:, layer, :, :width] = codes.take(rows, axis=0)
            out[:, layer, :, width : width + scales.shape[1]] = scales.take(rows, axis=0)


def checked_tables(
    config: ModelConfig, inventory: Inventory, token_map: np.ndarray
) -> EngramTables:
    """Maps a release's tables into memory, after checking their types and numbers of rows."""
    names = table_names(config)
    tables = EngramTables(config, _mapped(config, inventory, names) | {TOKEN_MAP: token_map})
    for (name, _), needed in zip(names, tables.addresses.table_rows, strict=True):
        if (rows := inventory[name].shape[0]) < needed:
            raise inventory[name].error(
                f"has {rows:,} rows, but engram_vocab_size and the heads call for {needed:,}"
            )
    return tables


def updated_tables(tables: EngramTables, inventory: Inventory) -> EngramTables:
    """Returns `tables` with those that `inventory` holds replaced."""
    config = tables.config
    replaced = [pair for pair in table_names(config) if inventory.tensors.keys() & pair]
    if not replaced:
        return tables
    return EngramTables(config, {**tables.arrays, **_mapped(config, inventory, replaced)})


def dummy_tables(config: ModelConfig, seed: int) -> EngramTables:
    """Makes one short random table that all layers share. Row numbers wrap around in it."""
    engram, names = config.engram, table_names(config)
    assert engram
    rows = min(max(engram.table_rows), _DUMMY_BYTES // engram.head_dim)
    size, groups = rows * engram.head_dim, table_tensors(config)[names[0][1]].shape[1]
    bits = np.random.default_rng(seed % 2**64).integers(2**32, size=-(-size // 4), dtype=np.uint32)
    codes = fp8_codes(bits).view(DTYPES["F8_E4M3"])[:size].reshape(rows, -1)
    scales = np.full((rows, groups), 2.0 ** fp8_exponent(1), DTYPES["F8_E8M0"])
    arrays = {name: x for pair in names for name, x in zip(pair, (codes, scales), strict=True)}
    token_map = np.arange(config.vocab_size, dtype=np.int64) % engram.compressed_vocab_size
    return EngramTables(config, arrays | {TOKEN_MAP: token_map})


def _mapped(
    config: ModelConfig, inventory: Inventory, pairs: Iterable[tuple[str, str]]
) -> dict[str, np.ndarray]:
    expected, names = table_tensors(config), [name for pair in pairs for name in pair]
    for name in names:
        check_type(inventory[name], [expected[name].dtype], expected[name].shape)
    return {name: inventory[name].mapped() for name in names}


def find_token_map(
    config: ModelConfig, folder: Path, tokenizer: str | None, loaded: EngramTables | None
) -> np.ndarray:
    """Returns each token's compressed id. Tokens that differ in case, accents or spaces share one.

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
    steps: list[Any] = [step() for step in folding]
    steps.append(normalizers.Replace(Regex(r"[ \t\r\n]+"), " "))
    steps.append(normalizers.Replace(Regex(r"\A \z"), _KEPT_SPACE))
    speller.normalizer = normalizers.Sequence([*steps, normalizers.Strip()])
    encode = _ready(speller).encode
    return [bytes(encode(text).ids).decode().replace(_KEPT_SPACE, " ") for text in texts]


def _ready(tokenizer: Any) -> Any:
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0 on
