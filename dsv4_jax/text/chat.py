"""Chat prompts, written by DeepSeek's own `deepseek-recipe`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from dsv4_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from deepseek_recipe import Conversation

Message = Mapping[str, Any]  # as in OpenAI's Chat Completions
Tool = Mapping[str, Any]

RECIPE_MODEL = "DeepSeek-V4-Pro"  # the recipe's name for the format that Flash and Pro share
V41_RECIPE_MODEL = "DeepSeek-V4.1-Flash"
TEMPLATE_OPTIONS = ("thinking", "enable_thinking", "reasoning_effort")
PART_SEPARATOR = "\n\n"  # as the recipe joins the parts of a message


class Thinking(NamedTuple):
    """Whether the model reasons first, and how hard. None is left to a default."""

    on: bool | None = None
    effort: str | None = None
    variables: Mapping[str, Any] = MappingProxyType({})  # any others, for a chat template

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Thinking":
        """From `chat_template_kwargs`."""
        *switches, effort = map(options.get, TEMPLATE_OPTIONS)
        given = [switch for switch in switches if switch is not None]
        if any(switch not in (True, False) for switch in given):
            raise ValueError(f"In chat_template_kwargs, thinking is true or false, not {given}.")
        others = {name: value for name, value in options.items() if name not in TEMPLATE_OPTIONS}
        return cls(any(given) if given else None, effort, others)

    def as_fields(self) -> dict[str, Any]:
        """Of a Chat Completions request."""
        if self.effort is not None and not self.on:
            raise ValueError("reasoning_effort needs thinking to be turned on.")
        switch = {"type": "enabled" if self.on else "disabled"}
        return {"thinking": switch, "reasoning_effort": self.effort}


class RecipeEncoder:
    def __init__(self, tokenizer: Tokenizer, model: str = RECIPE_MODEL) -> None:
        import deepseek_recipe as recipe  # a large native library, which only chat needs

        self._recipe, self.model = recipe, model
        encoding = (
            recipe.DeepseekV4Encoding if model == RECIPE_MODEL else recipe.DeepseekV41Encoding
        )
        self._encoding = encoding().with_tokenizer(recipe.Tokenizer.from_file(str(tokenizer.path)))

    def check(self, thinking: Thinking) -> None:
        if unknown := sorted(thinking.variables):
            raise ValueError(f"chat_template_kwargs knows {TEMPLATE_OPTIONS}, but not {unknown}.")

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> tuple[str, list[int]]:
        """The prompt's text and ids."""
        self.check(thinking := Thinking.from_options(options or {}))
        fields = {
            "model": self.model,
            "messages": recipe_messages(messages),
            "tools": list(tools) if tools else None,
            **thinking.as_fields(),
        }
        request = recipe_request(self._recipe.ChatCompletionRequest, fields)
        with recipe_errors():
            conversation = request.convert(self._recipe.ConversionOptions()).conversation
            return self.text(conversation), self.tokens(conversation)

    def text(self, conversation: "Conversation") -> str:
        return self._encoding.render_conversation(conversation).prompt

    def tokens(self, conversation: "Conversation") -> list[int]:
        """A special token's spelling in a message stays plain text."""
        return self._encoding.encode(conversation)


def recipe_request(protocol: Any, fields: Mapping[str, Any]) -> Any:
    """The recipe says what is malformed but not where, so after an error each field goes alone."""
    least = {"model": RECIPE_MODEL, "messages": []}
    with recipe_errors():
        try:
            return protocol(least | dict(fields))
        except (OverflowError, ValueError):
            for name, value in fields.items():
                try:
                    protocol(least | {name: value})
                except (OverflowError, ValueError) as error:
                    raise ValueError(f"{name}: {error}") from error
            raise


@contextmanager
def recipe_errors() -> Iterator[None]:
    """Whatever the recipe raises for a bad request becomes a ValueError."""
    from deepseek_recipe import ConversionError

    try:
        yield
    except (ConversionError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error)
        if isinstance(error, ConversionError):
            cause = json.loads(error.body)["error"]["message"]
        raise ValueError(f"The messages cannot be encoded: {cause}") from error


def recipe_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """With OpenAI's `developer` role and vLLM's `reasoning` under the names of DeepSeek's API."""
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError('A conversation is a list of messages: {"role": ..., "content": ...}.')
    renamed = [dict(message) for message in messages]
    for message in renamed:
        check_text_only(message.get("content"), ("text",))
        if beside := [name for name in ("images", "audio") if message.get(name)]:
            raise ValueError(f"The model reads only text, not a message's {beside[0]}.")
        if message.get("role") == "developer":
            message["role"] = "system"
        if reasoning := message.pop("reasoning", None):
            message["reasoning_content"] = message.get("reasoning_content") or reasoning
    return renamed


def check_text_only(content: Any, kinds: tuple[str, ...]) -> None:
    """The recipe would put a placeholder where an image stood, and say nothing."""
    for part in content if isinstance(content, list | tuple) else ():
        if isinstance(part, Mapping):
            if part.get("type") not in kinds:
                raise ValueError(f"The model reads only text, not {part.get('type')!r} content.")
            check_text_only(part.get("content"), kinds)
