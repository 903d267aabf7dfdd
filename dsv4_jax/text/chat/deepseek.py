"""Writes the prompts of DeepSeek's releases, as the encoder that came with each one does.

`deepseek-recipe` supplies the wording of V4 and V4.1. The order is written here, because the recipe
knows only the latest V4, and moves every system message to the head of its prompt.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from dsv4_jax.text.chat.conversation import Call, ChatMessage, Conversation, order_tool_results
from dsv4_jax.text.chat.literal import Quoter, inside
from dsv4_jax.text.chat.tool_grammar import Dsml
from dsv4_jax.text.tokenizer import END_OF_THOUGHT, START_OF_THOUGHT, TOOL_MARK

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
SYSTEM, REMINDER = "<｜System｜>", "<｜latest_reminder｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
BLANK_LINE = "\n\n"
FORMAT_HEADING = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:"
V41_EFFORT = (
    "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
)
V32_TOOLS = """## Tools
You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part \
of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>
String and scalar parameters should be specified as is without any escaping or quotes, while lists \
and objects should use JSON format. The "string" attribute should be set to "true" for string type \
parameters and "false" for other types (numbers, booleans, arrays, objects).
If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:
<｜DSML｜function_calls>
...
</｜DSML｜function_calls>
<function_results>
...
</function_results>
<think>...thinking about results</think>
Here are the functions available in JSONSchema format:
<functions>
{}
</functions>
"""
HIGH_EFFORTS: Any = "medium", "high", "xhigh"  # which these releases do not tell apart


@dataclass(frozen=True)
class V4:
    """Writes V4's prompts. `efforts` maps each effort to the recipe's name for its instruction."""

    markup: Dsml
    efforts: Mapping[str | int | None, Any]
    variables: ClassVar = frozenset(["drop_thinking"])
    system_token: ClassVar = ""
    encoding: ClassVar = "DeepseekV4Encoding"

    def render(self, conversation: Conversation, quote: Quoter) -> str:
        """Returns the prompt, with what the messages say marked by `quote`."""
        thinking, messages = conversation.thinking, list(conversation.messages)
        preamble = _preamble(conversation, _tools_section(self.encoding), quote)
        if preamble and messages[0].role != "system":
            messages.insert(0, ChatMessage("system"))
        turns = _group_turns(messages)
        last_query = max((i for i, turn in enumerate(turns) if self._is_query(turn, i)), default=-1)
        if conversation.shown_tools or not thinking.variables.get("drop_thinking", True):
            last_query = -1  # every thought is kept

        effort = self._effort(thinking.effort) if thinking.on else ""
        pieces = [BOS, self.system_token if effort or messages[0].role == "system" else "", effort]
        awaited = False  # whether a user's turn has no answer yet
        call_order: dict[str, int] = {}  # the index of each of the latest calls, by id
        for index, turn in enumerate(turns):
            first, is_last = turn[0], index == len(turns) - 1
            if first.role == "assistant":
                thinks = bool(thinking.on) and index > last_query
                is_open = is_last and conversation.ending == "continue"
                pieces.append(_assistant(first, self.markup, quote, thinks, is_open))
                awaited = False
                if first.calls:
                    call_order = {call.id: i for i, call in enumerate(first.calls) if call.id}
            elif first.role == "system":
                pieces += [self.system_token if index else "", _text(first, quote)]
                pieces.append("" if index else preamble)
                awaited |= bool(index and self.system_token)
            elif first.role == "latest_reminder":
                pieces += [REMINDER, _text(first, quote)]
            else:
                pieces += [USER, BLANK_LINE.join(_blocks(turn, call_order, quote))]
                awaited = True

            # The encoders open no reply after a system message, so a prompt could end without one.
            following = None if is_last else turns[index + 1][0].role
            continued = following and index + 2 == len(turns) and conversation.ending == "continue"
            answered = following == "assistant" and awaited
            if answered or continued or (is_last and conversation.ending == "reply"):
                pieces += [ASSISTANT, _thought_tag(bool(thinking.on) and index >= last_query)]
        return "".join(pieces)

    def _is_query(self, turn: list[ChatMessage], index: int) -> bool:
        """Says whether this turn is a new query, so that the thoughts before it are dropped."""
        return turn[0].role in ("user", "tool", "developer")

    def _effort(self, effort: str | int | None) -> str:
        if isinstance(effort, int):
            raise ValueError("Only V4.1 takes a number as its reasoning_effort.")
        return _effort_instruction(self.efforts.get(effort, "low"))


class V41(V4):
    """Writes V4.1's prompts, in which system messages have a token and efforts are numbers."""

    system_token: ClassVar = SYSTEM
    encoding: ClassVar = "DeepseekV41Encoding"

    def _is_query(self, turn: list[ChatMessage], index: int) -> bool:
        roles = {message.role for message in turn}
        return bool(roles & {"user", "developer"}) or (index > 0 and "system" in roles)

    def _effort(self, effort: str | int | None) -> str:
        return V41_EFFORT.format(self.efforts.get(effort, effort))


@dataclass(frozen=True)
class V32:
    """Writes V3.2's prompts: tool results continue the assistant's turn, and no effort is named."""

    markup: Dsml
    variables: ClassVar = frozenset[str]()

    def render(self, conversation: Conversation, quote: Quoter) -> str:
        """Returns the prompt, with what the messages say marked by `quote`."""
        messages = list(order_tool_results(conversation.messages))
        roles = [message.role for message in messages]
        queries = [i for i, role in enumerate(roles) if role in ("user", "developer")]
        last_query = max(queries, default=-1)
        pieces = [BOS, _preamble(conversation, V32_TOOLS, quote)]
        for index, message in enumerate(messages):
            thinks = bool(conversation.thinking.on) and index >= last_query
            following = roles[index + 1] if index + 1 < len(roles) else None
            text, header = "\n".join(message.parts), ASSISTANT + _thought_tag(thinks)
            if message.role == "assistant":
                is_open = not following and conversation.ending == "continue"
                joined = replace(message, parts=[text])
                pieces.append(_assistant(joined, self.markup, quote, thinks, is_open))
            elif message.role == "tool":
                if not index or roles[index - 1] != "tool":
                    pieces.append("\n\n<function_results>")
                result = quote(inside(text, ("result", "function_results")))
                pieces.append(f"\n<result>{result}</result>")
                if following != "tool":
                    pieces.append(f"\n</function_results>\n\n{_thought_tag(thinks)}")
                continue
            elif message.role in ("user", "developer"):
                lead = "\n\n# The user's message is: " if message.role == "developer" else ""
                pieces += [USER, lead, quote(text), header if following else ""]
            else:
                pieces.append(quote(text))
            if not following and conversation.ending == "reply":
                pieces.append(header)
        return "".join(pieces)


def _group_turns(messages: Sequence[ChatMessage]) -> list[list[ChatMessage]]:
    """Groups messages into turns. A run of the user's and the tools' is one turn."""
    turns = []
    for by_user, run in itertools.groupby(messages, lambda it: it.role in ("user", "tool")):
        group = list(run)
        turns += [group] if by_user else [[message] for message in group]
    return turns


def _blocks(turn: list[ChatMessage], call_order: Mapping[str, int], quote: Quoter) -> Iterator[str]:
    """Yields a user's turn, with its results in the order of their calls."""
    results = [message for message in turn if message.role == "tool"]
    ordered = iter(sorted(results, key=lambda result: call_order.get(result.call_id, 0)))
    for message in turn:
        if message.role == "tool":
            result = inside(BLANK_LINE.join(next(ordered).parts), ("tool_result",))
            yield f"<tool_result>{quote(result)}</tool_result>"
        else:
            yield _text(message, quote)


def _assistant(
    message: ChatMessage, markup: Dsml, quote: Quoter, thinks: bool, is_open: bool
) -> str:
    """Writes an assistant's message. An open one stays in its thought until it has content."""
    content = _text(message, quote)
    thought = quote(message.reasoning) + END_OF_THOUGHT * bool(content or not is_open)
    calls = "\n".join(_invoke(call, markup, quote) for call in message.calls)
    block = calls and f"{markup.opening}{calls}\n</{TOOL_MARK}{markup.block}>"
    return thought * thinks + content + block + EOS * (not is_open)


def _invoke(call: Call, markup: Dsml, quote: Quoter) -> str:
    invoke, parameter = TOOL_MARK + markup.invoke, TOOL_MARK + markup.parameter
    parameters = "\n".join(
        f'<{parameter} name="{quote(name)}" string="{_json(isinstance(value, str))}">'
        f"{quote(value if isinstance(value, str) else _json(value))}</{parameter}>"
        for name, value in call.arguments.items()
    )
    return f'<{invoke} name="{quote(call.name)}">\n{parameters}\n</{invoke}>'


def _preamble(conversation: Conversation, tools_section: str, quote: Quoter) -> str:
    """Returns what the system prompt says of the tools and of the answer's format."""
    schemas = "\n".join(_json(tool.definition) for tool in conversation.shown_tools)
    sections = [tools_section.format(quote(schemas))] if schemas else []
    if shown := conversation.answer.shown:
        sections.append(f"{FORMAT_HEADING}\n{quote(_json(shown))}")
    return "".join(BLANK_LINE + section for section in sections)


def _text(message: ChatMessage, quote: Quoter) -> str:
    return quote(BLANK_LINE.join(message.parts))


def _thought_tag(thinks: bool) -> str:
    return START_OF_THOUGHT if thinks else END_OF_THOUGHT


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@functools.cache
def _effort_instruction(effort: str) -> str:
    return _recipe_opening(V4.encoding, reasoning_effort=effort)


@functools.cache
def _tools_section(encoding: str) -> str:
    """Returns the recipe's instructions on tools, with `{}` in place of their schemas."""
    from deepseek_recipe import ToolDefinition

    tool: dict[str, Any] = {"name": "f", "description": "", "parameters": {}}
    opening = _recipe_opening(encoding, thinking_mode=False, tools=[ToolDefinition(**tool)])
    return opening.removeprefix(SYSTEM).lstrip().replace(_json(tool), "{}")


def _recipe_opening(encoding: str, **settings: Any) -> str:
    """Returns what the recipe writes before a user's first message."""
    import deepseek_recipe as recipe  # a large native library, which only chat needs

    conversation = recipe.Conversation([recipe.UserMessage("Hi")], **settings)
    prompt = getattr(recipe, encoding)().render_conversation(conversation).prompt
    return prompt.removeprefix(BOS).partition(USER)[0]
