"""Defines the one form of a chat, whichever protocol brought it and whichever model reads it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from dsv4_jax.text.chat.arguments import Function

Message = Mapping[str, Any]  # as in OpenAI's Chat Completions
Tool = Mapping[str, Any]  # as in OpenAI's Chat Completions

SWITCHES = "thinking", "enable_thinking"
TEMPLATE_OPTIONS = *SWITCHES, "reasoning_effort"
NO_EFFORT = "none"
EFFORTS = NO_EFFORT, "minimal", "low", "medium", "high", "xhigh", "max"


class Thinking(NamedTuple):
    """Says whether the model reasons first, and how hard. None leaves a field to its default."""

    on: bool | None = None
    effort: str | int | None = None  # V4.1 also takes a number from 1 to 100
    variables: Mapping[str, Any] = MappingProxyType({})  # any others, for a chat template

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Thinking":
        """Reads `chat_template_kwargs`."""
        *switches, effort = map(options.get, TEMPLATE_OPTIONS)
        explicit = [switch for switch in switches if switch is not None]
        if any(switch not in (True, False) for switch in explicit):
            raise ValueError(f"In chat_template_kwargs, thinking is true or false, not {explicit}.")
        others = {name: value for name, value in options.items() if name not in TEMPLATE_OPTIONS}
        return cls(any(explicit) if explicit else None, effort, others)

    def over(self, default: "Thinking") -> "Thinking":
        """Fills what is left open from `default`. Naming an effort turns thinking on."""
        for effort in self.effort, default.effort:
            if effort not in (None, *EFFORTS) and not (type(effort) is int and 1 <= effort <= 100):
                raise ValueError(f"reasoning_effort is one of {EFFORTS}, not {effort!r}.")
        on = default.on if self.on is None and not self.effort else self.on is not False
        on = on and self.effort != NO_EFFORT
        effort = self.effort or default.effort
        variables = {**default.variables, **self.variables}
        return Thinking(on, None if on is False or effort == NO_EFFORT else effort, variables)


class Call(NamedTuple):
    """Holds a tool call from the conversation's history."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ChatMessage:
    role: str  # system, developer, latest_reminder, user, assistant or tool
    parts: Sequence[str] = ()  # of its text, which each release joins in its own way
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""  # of the call that a tool's message answers
    name: str = ""  # of the speaker, which only a template may show


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    names: frozenset[str] | None = None  # the only tools that may be called


class AnswerFormat(NamedTuple):
    """Constrains a reply that calls no tool."""

    schema: Any = None
    regex: str | None = None
    shown: Any = None  # what the prompt says of it, if the release has a place for that


# What follows the last message: a new one of the assistant's, more of the same one, or nothing.
Ending = Literal["reply", "continue", "closed"]


@dataclass(frozen=True)
class Conversation:
    """Holds a chat request's messages and tools, and all else that shapes its prompt."""

    messages: Sequence[ChatMessage]
    tools: Sequence[Function] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    parallel_calls: bool = True
    answer: AnswerFormat = field(default_factory=AnswerFormat)
    thinking: Thinking = field(default_factory=Thinking)
    ending: Ending = "reply"

    def __post_init__(self) -> None:
        if not self.messages:
            raise ValueError("messages: the conversation is empty.")
        last = self.messages[-1]
        if self.ending == "continue" and (last.role != "assistant" or last.calls):
            raise ValueError("Only an assistant's last message, without calls, can be continued.")
        if missing := set(self.tool_choice.names or ()) - {tool.name for tool in self.tools}:
            raise ValueError(f"tool_choice names {min(missing)!r}, which is not among the tools.")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise ValueError("tool_choice asks for a call, but there is no function to call.")

    @property
    def shown_tools(self) -> Sequence[Function]:
        """Returns the tools that the prompt lists.

        That is all of them unless the mode is "none", so that a change of `tool_choice` still hits
        the prefix cache.
        """
        return () if self.tool_choice.mode == "none" else self.tools

    @property
    def callable_tools(self) -> Sequence[Function]:
        """Returns the tools that `tool_choice` lets the model call."""
        names = self.tool_choice.names
        return [tool for tool in self.shown_tools if names is None or tool.name in names]


class Delta(NamedTuple):
    """Holds an increment of a reply. A "call" has the tool's name, and "end_call" completes it."""

    kind: Literal["reasoning", "content", "call", "arguments", "end_call"]
    text: str = ""
    call_id: str = ""  # with "call"


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Returns a tool call in the form of Chat Completions."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def order_tool_results(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Puts results straight after their calls, for prompts that pair the two by position alone.

    A call that was not answered gets an empty result if a later one was.
    """
    ids: list[str] = []
    for by_assistant, group in itertools.groupby(messages, lambda it: it.role == "assistant"):
        run = list(group)
        if by_assistant:
            ids = [call.id for message in run for call in message.calls]
        elif ids:
            results = [message for message in run if message.role == "tool"]
            yield from _in_order(results, ids)
            run = [message for message in run if message.role != "tool"]
        yield from run


def _in_order(results: list[ChatMessage], ids: list[str]) -> list[ChatMessage]:
    call_order = {call_id: index for index, call_id in enumerate(ids)}
    by_id = {result.call_id: result for result in results}
    if len(call_order) < len(ids):  # ids that repeat tell nothing
        return results
    if results and len(by_id) == len(results) and by_id.keys() <= call_order.keys():
        answered = ids[: max(call_order[call_id] for call_id in by_id) + 1]
        return [by_id.get(call_id, ChatMessage("tool", call_id=call_id)) for call_id in answered]
    return sorted(results, key=lambda result: call_order.get(result.call_id, len(ids)))
