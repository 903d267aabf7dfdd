"""Writes chat prompts with a Jinja template."""

import json
import re
import select
import subprocess
import weakref
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from dsv4_jax.config.checks import error_context
from dsv4_jax.text.chat import Conversation, sandbox
from dsv4_jax.text.chat.conversation import SWITCHES, ChatMessage, order_tool_results, tool_call
from dsv4_jax.text.chat.literal import SEAM, Quoter, inside, unmarked
from dsv4_jax.text.chat.messages import plain_json
from dsv4_jax.text.chat.sandbox import CPU_SECONDS, MEMORY_BYTES, names_read
from dsv4_jax.text.chat.tool_grammar import CALL, KEY, GlmTags, JsonCalls, Markup
from dsv4_jax.text.tokenizer import END_OF_THOUGHT, START_OF_THOUGHT, Tokenizer
from dsv4_jax.text.tokenizer_files import SETTINGS_FILE, TEMPLATE_FILE, read_text
from dsv4_jax.text.workers import check_cancelled, start_child

POLL_MILLISECONDS = 50  # between two checks that a prompt is still wanted
SUPPLIED = {"messages", "tools", "documents", "add_generation_prompt"}
RESULT_WRAPPER = re.compile(r"</(\w*(?:result|response|output)s?)>")
# Stands at the end of a message that is to be continued. Its space shows if the template trims.
UNFINISHED = f"UNFINISHED{SEAM[::-1]} "
# How each known markup begins a call of the tool `probe`.
PROBED_CALLS: dict[str, Markup] = {
    rf'{CALL}\s*\{{\s*"name":\s*"probe"': JsonCalls(),
    rf"{CALL}probe\s*{KEY}": GlmTags(),
}


class ChatTemplate:
    """Renders conversations with the template `source`, or else with the tokenizer's own.

    `markup` are the tokens of tool calls.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None, markup: Collection[str]) -> None:
        self._sources = {"default": source} if source else _read_sources(tokenizer)
        with error_context("The chat template is not valid", TemplateError, RecursionError):
            names = set().union(*map(names_read, self._sources.values()))
        self.variables, self._shows_tools = names - SUPPLIED, "tools" in names
        self._named_tokens, markers = tokenizer.named_tokens, tokenizer.markers
        all_text = "".join(self._sources.values())
        self.knows_thoughts = START_OF_THOUGHT in all_text or END_OF_THOUGHT in all_text
        self.shows_calls = "tool_calls" in all_text
        self._knows_developer = bool(re.search("[\"']developer[\"']", all_text))
        # A wrapper that is a token cannot be closed by text.
        wrappers = RESULT_WRAPPER.findall(all_text)
        self._wrappers = {it for it in wrappers if f"</{it}>" not in markers}
        # An assistant's content may be a reply that nothing has parsed.
        self._quote_reply = Quoter(set(markers) - {START_OF_THOUGHT, END_OF_THOUGHT, *markup})
        self._renderer = Renderer()

    @cached_property
    def markup(self) -> Markup | None:
        """Finds the markup of tool calls, by having the template write one. None if unknown."""
        call = tool_call("call_0000", "probe", {"key": "value"})
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}}
        function = {"name": "probe", "description": "A", "parameters": schema}
        messages = [{"role": "user", "content": "Hi"}]
        try:
            prompt = self._run(
                {
                    "messages": [
                        *messages,
                        {"role": "assistant", "content": "", "tool_calls": [call]},
                    ],
                    "tools": [{"type": "function", "function": function}],
                }
            )
        except ValueError:
            return None
        found = (markup for opening, markup in PROBED_CALLS.items() if re.search(opening, prompt))
        return next(found, None) if self._shows_tools else None

    def render(self, conversation: Conversation, quote: Quoter) -> str:
        """Returns the prompt, with what the messages say marked by `quote`."""
        thinking, ordered = conversation.thinking, order_tool_results(conversation.messages)
        messages = [self._message(message, quote) for message in ordered]
        unfinished = messages.pop() if conversation.ending == "continue" else None
        for message in messages:  # a thought that was cut short must not seem to be open still
            if START_OF_THOUGHT in (text := message["content"]).rpartition(END_OF_THOUGHT)[2]:
                message["content"] = quote(unmarked(text))
        tools = [{"type": "function", "function": it.definition} for it in conversation.shown_tools]
        # Templates know the switch by either name. What is not given is left to their defaults.
        switches = {**dict.fromkeys(SWITCHES, thinking.on), "reasoning_effort": thinking.effort}
        variables = {name: value for name, value in switches.items() if value is not None}
        variables |= quote(plain_json(dict(thinking.variables)))
        variables |= {"messages": messages, "tools": quote(tools) or None}
        variables["add_generation_prompt"] = conversation.ending != "closed"
        try:
            return self._continued(variables, unfinished) if unfinished else self._run(variables)
        except ValueError as error:
            cause = unmarked(str(error))
            raise ValueError(f"The chat template fails on these messages: {cause}") from error

    def _continued(self, variables: dict[str, Any], unfinished: dict[str, Any]) -> str:
        """Returns a prompt that ends in the content of `unfinished`, or else in its thought."""
        content, thought = unfinished["content"], unfinished.get("reasoning", "")
        if content or thought:
            parts = ("content",) if content else ("reasoning", "reasoning_content")
            marked = unfinished | {part: unfinished[part] + UNFINISHED for part in parts}
            ending = {"messages": [*variables["messages"], marked], "add_generation_prompt": False}
            prompt, found, rest = self._run(variables | ending).partition(UNFINISHED.strip())
            if found:
                return prompt if rest.startswith(" ") else prompt.rstrip()
        # The template does not show the message, so it goes where a reply would.
        if not (prompt := self._run(variables)).rstrip().endswith(START_OF_THOUGHT):
            return prompt + content
        return prompt + thought + (content and END_OF_THOUGHT + content)

    def _run(self, variables: dict[str, Any]) -> str:
        name = "tool_use" if variables["tools"] and "tool_use" in self._sources else "default"
        variables = self._named_tokens | variables | {"documents": None}
        return self._renderer.render(self._sources[name], variables)

    @cached_property
    def _separator(self) -> str:
        """Finds what the template puts between the parts of a message, by giving it two.

        For a template that takes only strings it is a line break, as in vLLM.
        """
        parts = [{"type": "text", "text": text} for text in ("FIRST-PART", "SECOND-PART")]
        try:
            prompt = self._run({"messages": [{"role": "user", "content": parts}], "tools": None})
        except ValueError:
            return "\n"
        between = re.search(r"FIRST-PART([^{}]*?)SECOND-PART", prompt)  # no brace of a printed list
        return between[1] if between else "\n"

    def _message(self, message: ChatMessage, quote: Quoter) -> dict[str, Any]:
        """Writes a message as templates expect it: content is text, and arguments are dicts."""
        role, parts = message.role, message.parts
        if role == "latest_reminder" or (role == "developer" and not self._knows_developer):
            role = "system"
        content = self._separator.join(parts) if len(parts) > 1 else "".join(parts)
        content = inside(content, self._wrappers) if role == "tool" else content
        optional = {
            "name": message.name,
            "reasoning": message.reasoning,
            "reasoning_content": message.reasoning,
            "tool_calls": [tool_call(*call) for call in message.calls],
            "tool_call_id": message.call_id,
        }
        quoted = self._quote_reply(content) if role == "assistant" else quote(content)
        return {"role": role, "content": quoted} | {k: quote(v) for k, v in optional.items() if v}


class Renderer:
    """Renders in a child process, which is kept for the next prompt. Threads may share it."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _kill, self._idle)

    def render(self, source: str, variables: dict[str, Any]) -> str:
        """Renders the template `source`. Raises ValueError if it fails or exceeds a limit.

        If the task is cancelled meanwhile, the child is killed.
        """
        request = json.dumps([source, variables]).encode() + b"\n"
        child = self._take()
        assert child.stdin
        assert child.stdout
        try:
            with suppress(BrokenPipeError):  # its silence is reported below
                child.stdin.write(request)
                child.stdin.flush()
            answered = select.poll()
            answered.register(child.stdout, select.POLLIN)
            while not answered.poll(POLL_MILLISECONDS):
                check_cancelled()
            if not (line := child.stdout.readline()).endswith(b"\n"):
                raise ValueError(
                    f"it needs more than {CPU_SECONDS} s of processor time, or more than "
                    f"{MEMORY_BYTES >> 20} MiB of memory"
                )
        except BaseException:
            _kill([child])
            raise
        self._idle.append(child)
        prompt, fault = json.loads(line)
        if fault is not None:
            raise ValueError(fault)
        return prompt

    def _take(self) -> "subprocess.Popen[bytes]":
        """Returns an idle child that is still alive, or else starts a new one."""
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _kill([child])
            return child
        # In a group of its own, so that Ctrl-C in a terminal leaves it alone.
        return start_child(sandbox.__file__, stdin=subprocess.PIPE, process_group=0)


def _kill(children: "list[subprocess.Popen[bytes]]") -> None:
    for child in children:
        with suppress(BrokenPipeError), child:
            child.kill()


def _read_sources(tokenizer: Tokenizer) -> dict[str, str]:
    """Finds the templates by name. Older checkpoints keep one or several in the settings."""
    folder = tokenizer.path.parent
    path = folder / TEMPLATE_FILE
    found = read_text(path) if path.exists() else tokenizer.settings.get("chat_template")
    listed = found if isinstance(found, list) else [{"name": "default", "template": found}]
    sources = {}
    for item in listed:
        match item:
            case {"name": "default" | "tool_use" as name, "template": str(source)}:
                sources[name] = source
    if not sources.get("default"):
        raise ValueError(
            f"This model chats through a template, but {folder} has no {TEMPLATE_FILE}, and no "
            f"chat_template in {SETTINGS_FILE}. Put one there, or set chat_template."
        )
    return sources
