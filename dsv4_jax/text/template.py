"""Chat prompts, written by the Jinja template that lies beside a tokenizer."""

import json
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from dsv4_jax.text.chat import PART_SEPARATOR, Message, Thinking, Tool, recipe_messages
from dsv4_jax.text.tokenizer import (
    END_OF_THOUGHT,
    SETTINGS_FILE,
    START_OF_THOUGHT,
    TEMPLATE_FILE,
    Tokenizer,
)

ROLES = "system", "user", "assistant", "tool"
EFFORTS = None, "minimal", "low", "medium", "high", "xhigh", "max"
SUPPLIED = {"messages", "tools", "documents", "add_generation_prompt"}
# Put inside an added token's spelling in a message. No token is formed across it.
SEAM = uuid.uuid4().hex


class ChatTemplate:
    """`markup` are the tokens of tool calls, which an assistant's own words may hold."""

    def __init__(self, tokenizer: Tokenizer, markup: Collection[str] = ()) -> None:
        from dsv4_jax.text.sandbox import SANDBOX, TemplateError, names_read  # imports Jinja

        self._tokenizer, folder = tokenizer, tokenizer.path.parent
        settings = _read_settings(folder / SETTINGS_FILE)
        sources = _read_sources(folder, settings)
        try:
            self._templates = {name: SANDBOX.from_string(text) for name, text in sources.items()}
        except TemplateError as error:
            raise ValueError(f"The chat template in {folder} is not valid: {error}") from error
        self._variables = set().union(*map(names_read, sources.values())) - SUPPLIED
        self._named_tokens = {
            name: spelling
            for name, token in settings.items()
            if name.endswith("_token")
            and isinstance(spelling := token.get("content") if type(token) is dict else token, str)
        }
        self._added = [tokenizer.decode([token]) for token in tokenizer.added_ids]
        self._own_words = {START_OF_THOUGHT, END_OF_THOUGHT, *markup}

    def check(self, thinking: Thinking) -> None:
        if thinking.effort not in EFFORTS:
            raise ValueError(f"reasoning_effort is one of {EFFORTS[1:]}, not {thinking.effort!r}.")
        if thinking.effort and thinking.on is False:
            raise ValueError("reasoning_effort needs thinking to be turned on.")
        if unread := sorted(set(thinking.variables) - self._variables):
            raise ValueError(f"chat_template_kwargs cannot set {unread} in this model's template.")

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> tuple[str, list[int]]:
        """The prompt's text and ids."""
        pieces = self.render(messages, tools, Thinking.from_options(options or {}))
        return "".join(pieces), self.tokens(pieces)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, thinking: Thinking
    ) -> list[str]:
        """The prompt, cut inside each spelling of an added token that must stay plain text."""
        self.check(thinking)
        said = [_template_message(message) for message in recipe_messages(messages)]
        if not isinstance(tools or [], list | tuple) or not all(
            type(t) is dict for t in tools or ()
        ):
            raise ValueError("tools must be a list of dicts, as in Chat Completions.")
        said, tools = self._with_seams(said, tools)
        begun = said.pop() if said and said[-1].get("prefix") else None
        if not said:
            raise ValueError("The conversation is empty.")
        if any(message.get("prefix") for message in said):
            raise ValueError("Only the last message can have prefix set.")

        # Templates know the switch by either name. What is not given is left to their defaults.
        switches = dict.fromkeys(("thinking", "enable_thinking"), thinking.on)
        given = {**switches, "reasoning_effort": thinking.effort}
        variables = self._named_tokens | {k: v for k, v in given.items() if v is not None}
        variables |= _plain(thinking.variables)
        template = self._templates.get("tool_use" if tools else "", self._templates["default"])
        try:
            prompt = template.render(
                variables, messages=said, tools=tools, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            cause = str(error).replace(SEAM, "")
            raise ValueError(f"The chat template refuses these messages: {cause}") from error
        return (prompt + _continuation(begun, prompt) if begun else prompt).split(SEAM)

    def tokens(self, pieces: Sequence[str]) -> list[int]:
        encode = self._tokenizer.encode
        return [token for piece in pieces for token in encode(piece, add_special_tokens=False)]

    def _with_seams(self, messages: list[dict[str, Any]], tools: Any) -> tuple[list[Any], Any]:
        whole = _to_json([messages, tools or None])
        present = [token for token in self._added if _to_json(token)[1:-1] in whole]
        plain, tools = _seamed(json.loads(whole), present)
        foreign = [token for token in present if token not in self._own_words]
        for message, given in zip(plain, messages, strict=True):
            if message["role"] == "assistant":  # it may be a reply that nothing has parsed
                message["content"] = _seamed(given["content"], foreign)
        return plain, tools


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return settings


def _read_sources(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By name. Older checkpoints keep one template in the settings, or a list of named ones."""
    found, path = settings.get("chat_template"), folder / TEMPLATE_FILE
    try:
        found = path.read_text("utf-8") if path.exists() else found
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    listed = found if isinstance(found, list) else [{"name": "default", "template": found}]
    sources = {
        each["name"]: each["template"]
        for each in listed
        if isinstance(each, dict)
        and each.get("name") in ("default", "tool_use")
        and isinstance(each.get("template"), str)
    }
    if not sources.get("default"):
        raise ValueError(
            f"This model chats through a template, but {folder} has no {TEMPLATE_FILE}, and no "
            f"chat_template in {SETTINGS_FILE}. Put one there, or send prompts as plain text."
        )
    return sources


def _template_message(message: Message) -> dict[str, Any]:
    """As templates expect it: content is text, arguments are dicts, and nothing is null."""
    if (role := message.get("role")) not in ROLES:
        raise ValueError(f"A message's role is one of {ROLES}, not {role!r}.")
    if message.get("prefix") and (role != "assistant" or message.get("tool_calls")):
        raise ValueError("Only an assistant's message without tool_calls can have prefix set.")
    content = message.get("content")
    parts = content if isinstance(content, list | tuple) else [] if content is None else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in [*texts, message.get("reasoning_content") or ""]):
        raise ValueError(f"The model reads only text, but a message of the {role} holds more.")
    fields = {name: value for name, value in message.items() if value is not None}
    if calls := fields.get("tool_calls"):
        fields["tool_calls"] = list(map(_template_call, calls if type(calls) is list else [None]))
    return fields | {"content": PART_SEPARATOR.join(texts)}


def _template_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError('tool_calls is a list of {"function": {"name": ..., "arguments": ...}}.')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"The arguments of a call of {function['name']} are not a JSON object.")
    return {**call, "function": {**function, "arguments": arguments}}


def _continuation(begun: Message, prompt: str) -> str:
    """A message that has content has ended its thought."""
    if not prompt.rstrip().endswith(START_OF_THOUGHT):
        return begun["content"]
    answer = begun["content"] and END_OF_THOUGHT + begun["content"]
    return begun.get("reasoning_content", "") + answer


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"A chat template is given only what JSON can hold: {error}") from error


def _plain(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The sandbox lets a template call the methods of any other object."""
    return json.loads(_to_json(dict(variables)))


def _seamed(value: Any, spellings: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {_seamed(key, spellings): _seamed(each, spellings) for key, each in value.items()}
    if isinstance(value, list):
        return [_seamed(each, spellings) for each in value]
    for spelling in spellings if isinstance(value, str) else ():
        # Where a word ends, a tokenizer would cut anyway.
        word = re.match(r".*[^\W\d_](?=[\W\d_])", spelling)
        at = word.end() if word else 1
        value = value.replace(spelling, spelling[:at] + SEAM + spelling[at:])
    return value
