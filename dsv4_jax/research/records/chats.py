"""Puts the conversations of TRL, ShareGPT and Alpaca into OpenAI's form."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from dsv4_jax.research.records import unique_keys
from dsv4_jax.research.records.keys import TEMPLATE_KEYS, plain_key
from dsv4_jax.text.chat import Message

SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant"), "assistant"),
    "system": "system",
}
BEYOND_TEXT = "tool_calls", "function_call", "reasoning_content", "reasoning", "thinking"


class Chat(NamedTuple):
    """Holds the arguments of `LLM.render_chat`."""

    messages: list[Message]
    tools: list[Any] | None = None
    options: Mapping[str, Any] | None = None


def is_conversation(value: Any) -> bool:
    match value:
        case [{"role": _, "content": _} | {"role": _, "tool_calls": _}, *_]:
            return True
        case [{"from": _, "value": _}, *_]:
            return True
    return False


def messages_of(name: str, value: Any) -> list[Message]:
    """Returns `value` as messages in OpenAI's form. `name` names it in an error."""
    if not isinstance(value, list | tuple) or not all(isinstance(x, Mapping) for x in value):
        raise ValueError(f'{name} must be a list of messages: {{"role": ..., "content": ...}}.')
    return [_message(each) for each in value]


def chat_of(messages: list[Message], fields: Mapping[str, Any]) -> Chat:
    """Adds what the other keys of a record say about its conversation."""
    earlier: list[Message] = []
    history = fields.get("history", [])
    for pair in history if isinstance(history, list) else [history]:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError("history must be a list of pairs: an instruction and its response.")
        earlier += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    messages = earlier + messages
    system = {"role": "system", "content": fields.get("system")}
    if "system" in fields and system not in messages[:1]:
        messages = [system, *messages]
    tools = fields.get("tools")
    if isinstance(tools, str):  # as Arrow data sets keep them
        try:
            tools = json.loads(tools)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"tools must hold JSON ({error}).") from error
    if not isinstance(options := fields.get("chat_template_kwargs", {}), Mapping):
        raise ValueError(f"chat_template_kwargs must be an object, not {options!r}.")
    beside = [(key, _switch(fields[key])) for key in TEMPLATE_KEYS if key in fields]
    return Chat(messages, tools or None, unique_keys([*options.items(), *beside]) or None)


def reply_text(message: Message) -> str:
    """Returns the text of the assistant's message that is to be scored."""
    if beyond := next((key for key in BEYOND_TEXT if message.get(key)), None):
        raise ValueError(
            f"Only a plain reply can be scored, and this one has {beyond}. Give it as token ids."
        )
    if message.get("weight") == 0:
        raise ValueError("The last reply is the one that is scored, but its weight is 0.")
    return text_of(message)


def text_of(message: Message) -> str:
    match message.get("content"):
        case str(text) | [{"type": "text", "text": str(text)}]:
            return text
    raise ValueError(f"The content of the last {message.get('role')} message must be one text.")


def _message(raw: Message) -> Message:
    # Arrow gives each message the keys of all the others, with null for a value.
    message = {plain_key(key): value for key, value in raw.items() if value is not None}
    if "from" not in message:
        return message
    if not (role := SHAREGPT_ROLES.get(plain_key(sender := message.pop("from")))):
        raise ValueError(f"A message is from {sender!r}. Use {', '.join(SHAREGPT_ROLES)}.")
    return {"role": role, "content": message.pop("value", None), **message}


def _switch(value: Any) -> Any:
    """Turns the object that DeepSeek's API uses for `thinking` into a bool, and keeps all else."""
    match value:
        case {"type": "enabled" | "disabled" as state}:
            return state == "enabled"
    return value
