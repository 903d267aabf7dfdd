"""Reads a tokenizer's files as transformers does, and derives variants of what they describe.

A description is the content of a `tokenizer.json`. No function here changes its argument.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dsv4_jax.config.checks import error_context
from dsv4_jax.config.text_files import decode_text

Description = dict[str, Any]

FILE_NAME = "tokenizer.json"
TEMPLATE_FILE, SETTINGS_FILE = "chat_template.jinja", "tokenizer_config.json"  # beside it
SPACE_MARK = "▁"  # how SentencePiece spells a space
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def read_text(path: Path) -> str:
    with error_context(f"{path} cannot be read", OSError):
        return decode_text(path.read_bytes(), path)


def read_settings(folder: Path) -> dict[str, Any]:
    """Returns the content of the folder's tokenizer_config.json, if it has one."""
    path = folder / SETTINGS_FILE
    with error_context(f"{path} cannot be read", json.JSONDecodeError):
        settings = json.loads(read_text(path)) if path.exists() else {}
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return settings


def read_description(path: Path, settings: Mapping[str, Any]) -> Description:
    """Reads a tokenizer.json, and applies the `settings` that change how it encodes."""
    # A file keeps the truncation and padding of whoever saved it, which would damage prompts.
    description = json.loads(read_text(path)) | {"truncation": None, "padding": None}
    added = {token["id"]: token for token in description.get("added_tokens") or ()}
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        listed = added.setdefault(int(number), {"id": int(number), **_FLAGS, **token})
        if listed["content"] == token["content"]:
            listed |= {flag: token[flag] for flag in _FLAGS if flag in token}
    description["added_tokens"] = [added[number] for number in sorted(added)]
    return description | _stages_of_class(description, settings)


def is_byte_level(description: Description) -> bool:
    return [step["type"] for step in _steps(description.get("decoder"))] == ["ByteLevel"]


def is_sentencepiece(description: Description) -> bool:
    """Says whether tokens are text with `SPACE_MARK` for a space, or bytes such as <0x0A>."""
    steps = list(_steps(description.get("decoder")))
    others = [step for step in steps if step["type"] not in ("ByteFallback", "Fuse", "Strip")]
    match others:
        case [{"type": "Metaspace", "replacement": mark}]:
            return mark == SPACE_MARK
        case [{"type": "Replace", "pattern": {"String": mark}, "content": " "}]:
            return mark == SPACE_MARK
    return False


def adds_space(description: Description) -> bool:
    """Says whether encoding puts a space before a text."""
    return without_added_space(description) != description


def without_added_space(description: Description) -> Description:
    """Returns a description that puts no space before a text."""

    def changed(step: Any) -> Any:
        match step:
            case list():
                return list(map(changed, step))
            case {"type": "Sequence"}:
                return {key: changed(value) for key, value in step.items()}
            case {"type": "Prepend"}:
                return {"type": "Sequence", "normalizers": []}
            case {"type": "Metaspace"}:
                kept = {key: value for key, value in step.items() if key != "add_prefix_space"}
                return kept | {"prepend_scheme": "never"}
            case {"type": "ByteLevel", "add_prefix_space": True}:
                return step | {"add_prefix_space": False}
        return step

    stages = description.keys() & {"normalizer", "pre_tokenizer"}
    return description | {stage: changed(description[stage]) for stage in stages}


def renamed(description: Description, names: Mapping[str, str]) -> Description:
    """Returns a description in which tokens have other `names`, so that their own are plain text.

    It adds no special tokens to a text.
    """
    model = dict(description["model"])
    if isinstance(vocab := model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): token for piece, token in vocab.items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in vocab]
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    if merges := model.get("merges"):
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        gone = set(names)
        model["merges"] = [pair for pair in pairs if gone.isdisjoint([*pair, "".join(pair)])]
    added = [
        token | {"content": names.get(token["content"], token["content"])}
        for token in description["added_tokens"]
    ]
    return description | {"model": model, "added_tokens": added, "post_processor": None}


def _steps(stage: Any) -> Iterator[dict[str, Any]]:
    """Yields the steps of a decoder or a pre-tokenizer."""
    if stage and stage["type"] == "Sequence":
        for step in stage.get("decoders") or stage.get("pretokenizers") or ():
            yield from _steps(step)
    elif stage:
        yield stage


def _stages_of_class(description: Description, settings: Mapping[str, Any]) -> Description:
    """Returns the stages that the `tokenizer_class` of transformers has in place of the file's.

    Some models name a class that does not fit them. They were trained with the file's stages, so
    those stay if they cut by a pattern of their own, or add no space.
    """
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    adds, is_bpe = settings.get("add_prefix_space"), description["model"].get("type") == "BPE"
    if is_bpe and name == "LlamaTokenizer" and is_sentencepiece(description):
        # A space goes before a text, and in a legacy tokenizer after each added token too.
        adds = adds_space(description) if adds is None else adds
        scheme = "never" if not adds else "always" if settings.get("legacy") else "first"
        cut: dict[str, Any] = {
            "type": "Metaspace",
            "replacement": SPACE_MARK,
            "prepend_scheme": scheme,
        }
        return {"normalizer": None, "pre_tokenizer": cut | {"split": False}}
    has_pattern = any(step["type"] == "Split" for step in _steps(description.get("pre_tokenizer")))
    if is_bpe and name == "GPT2Tokenizer" and is_byte_level(description) and not has_pattern:
        # SmolLM2's file also cuts at digits, which changes the tokens of white space before them.
        cut = {"type": "ByteLevel", "add_prefix_space": bool(adds), "trim_offsets": True}
        return {"normalizer": None, "pre_tokenizer": cut | {"use_regex": True}}
    return {}
