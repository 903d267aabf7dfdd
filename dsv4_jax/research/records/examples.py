"""Finds the prompt and the reply in a record of any form. No key that changes them is ignored."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.research.records import chats, keys, unique_keys
from dsv4_jax.research.records.chats import Chat, Message, is_conversation, messages_of

Fields = dict[str, Any]
Ids = tuple[int, ...]

LARGEST_ID = 2**31 - 1
IGNORED_LABEL = -100  # as in transformers


class Example(NamedTuple):
    """Holds a prompt and the reply to score. With no reply, the prompt itself is scored."""

    prompt: str | Ids | Chat
    reply: str | Ids | None


def fields_of(value: Any) -> Fields:
    """Returns a record's keys in their plain spelling, without those that hold nothing."""
    fields = _plain(value if isinstance(value, Mapping) else {"prompt": value})
    body = fields.get("body")
    if isinstance(body, Mapping) and keys.MAIN_KEYS.intersection(_plain(body)):  # an OpenAI batch
        if not str(url := fields.get("url", "/v1/completions")).endswith("/completions"):
            allowed = "/v1/chat/completions or /v1/completions"
            raise ValueError(f"A batch's url is {allowed}, not {url}.")
        fields = _unnested("body", fields)
    return _unnested("extra_body", fields)  # where OpenAI's client takes vLLM's fields


def as_example(fields: Fields) -> Example:
    """Finds the prompt and the reply in the result of `fields_of`."""
    if fields.keys().isdisjoint(keys.PROMPT_KEYS + keys.ID_KEYS):
        wanted = ", ".join((*keys.PROMPT_KEYS, *keys.ID_KEYS))
        raise ValueError(f"A record needs one of the keys {wanted}; this has {[*fields]}.")
    for key, harmless in keys.UNSUPPORTED.items():
        if key in fields and fields[key] != harmless:
            raise ValueError(f"{key} would change what is scored, and is not supported. Remove it.")
    reply_key = _one_of(keys.REPLY_ID_KEYS, fields) or _one_of(keys.REPLY_KEYS, fields)
    example = _read(fields, fields.get(reply_key or ""))
    answers = [key for key in keys.ANSWER_KEYS if fields.get(key, "") != ""]
    if answers and example.reply is None:
        raise ValueError(f"To score {answers[0]}, rename it to completion. Otherwise, remove it.")
    return example


def token_ids(name: str, value: Any) -> Ids:
    """Checks that `value` is a list of token ids, and returns them. `name` names it in an error."""
    if not isinstance(value, list | tuple | np.ndarray):
        raise ValueError(f"{name} must be text or a list of token ids, not {value!r}.")
    for token in value:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise ValueError(f"{name} holds {token!r}, which is no token id.")
        if not 0 <= int(token) <= LARGEST_ID:
            raise ValueError(f"{name} holds {token}, which is out of range for a token id.")
    return tuple(map(int, value))


def _read(fields: Fields, reply: Any) -> Example:
    if id_key := _one_of(keys.ID_KEYS, fields):  # ids win over text, as in the prompts of `LLM`
        return _tokenised(id_key, fields, reply)
    _refuse(keys.MASK_KEYS, fields, "input_ids")
    if isinstance(labels := fields.get("labels"), list) and IGNORED_LABEL in labels:
        _refuse(("labels",), fields, "input_ids")
    if fields.get("instruction") or ("instruction" in fields and fields.get("input")):
        return _conversation([_alpaca_request(fields)], fields, reply)
    name = _prompt_key(fields)
    if name in keys.CHAT_KEYS or is_conversation(fields[name]):
        return _conversation(messages_of(name, fields[name]), fields, reply)
    _refuse(keys.CHAT_OPTION_KEYS, fields, "a prompt that is a list of messages")
    return Example(_text_or_ids(f"The {name}", fields[name]), _reply(reply))


def _tokenised(id_key: str, fields: Fields, reply: Any) -> Example:
    has_text = any(key in fields for key in keys.PROMPT_KEYS)
    if not has_text:  # otherwise the ids were made from these
        _refuse(keys.CHAT_OPTION_KEYS, fields, "a prompt that is a list of messages")
    context, scored = _split_by_masks(token_ids(f"The {id_key}", fields[id_key]), fields)
    if scored is not None and (has_text or reply is None):
        return Example(context, scored)
    if reply is not None and (scored is not None or (has_text and id_key == "input_ids")):
        raise ValueError(
            f"It is unclear whether {id_key} include the completion. If they do, mark it with "
            "completion_mask and remove its text. If not, name them prompt_token_ids, with no mask."
        )
    return Example(context, _reply(reply))


def _split_by_masks(ids: Ids, fields: Fields) -> tuple[Ids, Ids | None]:
    """Drops the padding, and returns the context and the scored ids, if a key marks any."""
    real = _span("attention_mask", _column("attention_mask", fields, ids) or [1] * len(ids))
    positions = _column("position_ids", fields, ids)
    if positions and positions[real.start : real.stop] != list(range(len(real))):
        raise ValueError("position_ids must count from 0. Give each sequence its own record.")
    masks = {key: mask for key in keys.SCORED_MASK_KEYS if (mask := _column(key, fields, ids))}
    if labels := _column("labels", fields, ids):
        if any(x not in (token, IGNORED_LABEL) for x, token in zip(labels, ids, strict=True)):
            raise ValueError(f"labels must repeat the ids, or be {IGNORED_LABEL}.")
        masks["labels"] = [label != IGNORED_LABEL for label in labels]
    if not masks:
        return ids[real.start : real.stop], None
    spans = [real, *(_span(key, mask) for key, mask in masks.items())]
    start = max(real.start + 1, *(span.start for span in spans))  # nothing predicts the first
    return ids[real.start : start], ids[start : min(span.stop for span in spans)]


def _column(key: str, fields: Fields, ids: Ids) -> list[Any] | None:
    if key not in fields:
        return None
    if not isinstance(fields[key], list | tuple | np.ndarray) or len(fields[key]) != len(ids):
        raise ValueError(f"{key} must be a list with a value for each of the {len(ids)} ids.")
    return list(fields[key])


def _span(key: str, mask: Sequence[Any]) -> range:
    if any(value not in (0, 1) for value in mask):
        raise ValueError(f"{key} must hold only 0 and 1.")
    marked = [position for position, value in enumerate(mask) if value]
    if not marked or marked[-1] - marked[0] >= len(marked):
        raise ValueError(f"{key} must mark one unbroken run of tokens.")
    return range(marked[0], marked[-1] + 1)


def _conversation(messages: list[Message], fields: Fields, reply: Any) -> Example:
    if is_conversation(reply):  # TRL's completion continues its prompt
        completion = messages_of("completion", reply)
        if len(completion) > 1 or completion[0]["role"] != "assistant":
            raise ValueError("A completion that lists messages must hold one, the assistant's.")
        reply = chats.reply_text(completion[0])
    elif reply is None and len(messages) > 1 and messages[-1].get("role") == "assistant":
        messages, reply = messages[:-1], chats.reply_text(messages[-1])
    return Example(chats.chat_of(messages, fields), _reply(reply))


def _alpaca_request(fields: Fields) -> Message:
    """Returns the user's message for an Alpaca record: the instruction, then the input.

    Dolly's `context` is Alpaca's `input`. Alpaca's `text` repeats the whole record.
    """
    instruction, text = fields["instruction"], fields.get("text", "")
    parts = [instruction, *(fields[key] for key in ("input", "context") if key in fields)]
    if not all(isinstance(part, str) for part in (*parts, text)):
        raise ValueError("An instruction and its input must be text.")
    other_text = () if instruction in text else ("text",)
    _one_of(("instruction", "prompt", *keys.CHAT_KEYS, *other_text), fields)
    return {"role": "user", "content": "\n".join(filter(None, parts))}


def _prompt_key(fields: Fields) -> str:
    """Returns the key that holds the prompt.

    A `prompt` that only repeats one of the messages, as in UltraChat, is ignored.
    """
    name, prompt = _one_of(keys.CHAT_KEYS, fields), fields.get("prompt")
    messages = messages_of(name, fields[name]) if name else []
    repeated = isinstance(prompt, str) and any(x.get("content") == prompt for x in messages)
    candidates = tuple(key for key in keys.PROMPT_KEYS if not (repeated and key == "prompt"))
    return _one_of(candidates, fields) or "prompt"


def _one_of(names: tuple[str, ...], fields: Fields) -> str | None:
    """Returns the name that the record has. An empty cell gives way to one that is filled."""
    present = [key for key in names if key in fields]
    filled = [key for key in present if not (isinstance(fields[key], str) and not fields[key])]
    if len(filled) > 1:
        raise ValueError(f"This record has both {filled[0]} and {filled[1]}. Keep one.")
    return next(iter(filled or present), None)


def _refuse(names: tuple[str, ...], fields: Fields, needed: str) -> None:
    if name := next((key for key in names if key in fields), None):
        raise ValueError(f"{name} needs {needed}, which this record lacks.")


def _plain(record: Mapping[Any, Any]) -> Fields:
    pairs = ((keys.plain_key(key), value) for key, value in record.items())
    return unique_keys((key, value) for key, value in pairs if not _is_blank(key, value))


def _unnested(key: str, fields: Fields) -> Fields:
    """Puts the keys of the object under `key`, if there is one, beside the others."""
    if not isinstance(inner := fields.get(key), Mapping):
        return fields
    outer = [(name, value) for name, value in fields.items() if name != key]
    return unique_keys([*outer, *_plain(inner).items()])


def _is_blank(key: str, value: Any) -> bool:
    """Says whether to drop a field. An empty prompt or reply is kept, so that it is reported."""
    is_empty = isinstance(value, str | list | dict) and not value
    return value is None or (is_empty and key not in keys.MAIN_KEYS)


def _reply(value: Any) -> str | Ids | None:
    return None if value is None else _text_or_ids("The continuation", value)


def _text_or_ids(name: str, value: Any) -> str | Ids:
    return value if isinstance(value, str) else token_ids(name, value)
