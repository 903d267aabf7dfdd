"""Turns a conversation into a prompt, in a given chat format."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from dsv4_jax.sampling.params import SamplingParams, StructuredOutputsParams
from dsv4_jax.text.chat import Conversation, Message, Thinking, Tool
from dsv4_jax.text.chat.conversation import TEMPLATE_OPTIONS
from dsv4_jax.text.chat.deepseek import V4, V32
from dsv4_jax.text.chat.literal import PromptTokenizer, Quoter, unmarked
from dsv4_jax.text.chat.messages import read_conversation
from dsv4_jax.text.chat.replies import ReplyParser
from dsv4_jax.text.chat.tool_grammar import Calls, JsonCalls, Markup, token_rules
from dsv4_jax.text.chat.unknown import check_spelling, warn_ignored
from dsv4_jax.text.tokenizer import END_OF_THOUGHT, START_OF_THOUGHT, Tokenizer

if TYPE_CHECKING:
    from dsv4_jax.text.chat.template import ChatTemplate


class ChatFormat(NamedTuple):
    """Says how a release writes its prompts and marks up its tool calls."""

    markup: Markup | None  # of tool calls; without one, the template shows which
    writer: V4 | V32 | None = None  # without one, the checkpoint's template writes the prompt

    def encoder(self, tokenizer: Tokenizer, template: str | None = None) -> "ChatEncoder":
        return ChatEncoder(self, tokenizer, template)


# For families whose checkpoints each have a template of their own, such as Llama and Qwen.
FROM_TEMPLATE = ChatFormat(None)


class ChatPrompt(NamedTuple):
    """Holds a chat's prompt, ready for the engine, and what is needed to parse its replies."""

    text: str
    tokens: list[int]
    structure: StructuredOutputsParams | None
    start_of_thought: int | None  # the token, if the reply may open a thought by itself
    end_of_thought: int | None  # the token, if the reply opens with reasoning, or may
    has_special_tags: bool  # whether the reply's tags would be skipped as special tokens
    parser: Callable[[], ReplyParser]  # makes a new parser for each choice

    def as_prompt(self, cache_salt: str | None) -> dict[str, Any]:
        return {"prompt_token_ids": self.tokens, "cache_salt": cache_salt}

    def constrain(self, params: SamplingParams) -> SamplingParams:
        """Returns `params` with this chat's grammar, if it has one, as `structured_outputs`."""
        if self.structure and params.structured_outputs:
            raise ValueError("structured_outputs cannot join a response format or enforced tools.")
        structure = self.structure or params.structured_outputs
        if structure and structure.after_reasoning and self.start_of_thought is not None:
            structure = dataclasses.replace(structure, may_start_reasoning=True)
        skips = params.skip_special_tokens and not self.has_special_tags
        return dataclasses.replace(params, structured_outputs=structure, skip_special_tokens=skips)


class ChatEncoder:
    """Turns conversations into prompts. A Jinja `template` overrides the format's writer."""

    def __init__(self, form: ChatFormat, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._format, self._tokenizer, self._template = form, tokenizer, template
        self._prompts = PromptTokenizer(tokenizer)
        self._quote = Quoter(tokenizer.markers)

    def check(self, thinking: Thinking) -> None:
        """Refuses reserved or misspelt `chat_template_kwargs`, and logs those with no effect."""
        thinking.over(Thinking())
        known = self._writer.variables if thinking.variables or self._template else ()
        for name in thinking.variables:
            if name in ("think", "messages", "tools", "add_generation_prompt"):
                raise ValueError(f"chat_template_kwargs cannot set {name}.")
            if name not in known:
                check_spelling("chat_template_kwargs key", str(name), {*known, *TEMPLATE_OPTIONS})
                warn_ignored("chat_template_kwargs key", name)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> tuple[str, list[int]]:
        """Returns the text and ids of the prompt. `options` are `chat_template_kwargs`."""
        thinking = Thinking.from_options(options or {})
        prompt = self.prepare(read_conversation(messages, tools, thinking=thinking))
        return prompt.text, prompt.tokens

    def prepare(
        self,
        conversation: Conversation,
        default: Thinking | None = None,
        check_text: Callable[[str], None] | None = None,
    ) -> ChatPrompt:
        """Renders and tokenises a conversation.

        `check_text` sees the text before it is tokenised, and may refuse it for its length.
        """
        self.check(conversation.thinking)
        thinking = conversation.thinking.over((default or Thinking()).over(Thinking()))
        conversation = dataclasses.replace(conversation, thinking=thinking)
        writer, markup = self._writer, self._markup(conversation)
        marked = writer.render(conversation, self._quote)

        # Like DeepSeek's API, open the block of a forced call when no reasoning may precede it.
        forced = conversation.tool_choice.mode == "required" and conversation.ending == "reply"
        opening = writer.markup.opening if isinstance(writer, V4) else ""
        if opened := bool(opening and forced and not thinking.on):
            marked += opening

        text = unmarked(marked)
        if check_text:
            check_text(text)
        tokens = self._prompts.encode(marked)
        thinks, functions = self._thinks(conversation, marked, tokens), conversation.callable_tools
        tags = [START_OF_THOUGHT, END_OF_THOUGHT] if thinks is not False else []
        if markup and functions:
            token_rules(markup.tokens, self._tokenizer)  # raises if the tokenizer lacks one
            tags += markup.tokens
        start, end = map(self._tokenizer.token_id, (START_OF_THOUGHT, END_OF_THOUGHT))
        own_lines = self._format is FROM_TEMPLATE
        return ChatPrompt(
            text,
            tokens,
            self._structure(conversation, markup, opened),
            start_of_thought=start if thinks is None else None,
            end_of_thought=None if thinks is False else end,
            has_special_tags=any(map(self._tokenizer.is_special, tags)),
            parser=partial(ReplyParser, markup, functions, thinks, opened, own_lines),
        )

    def _markup(self, conversation: Conversation) -> Markup | None:
        """Returns the markup of tool calls. Raises ValueError if the chat has tools but none."""
        if self._format.markup or isinstance(template := self._writer, V4 | V32):
            return self._format.markup
        if conversation.shown_tools and not template.markup:
            raise ValueError(
                "tools: this model's chat template shows no tools, or their calls cannot be "
                "parsed. Those that can are in <tool_call> tags, as Qwen3 or GLM writes them."
            )
        if not template.shows_calls and any(message.calls for message in conversation.messages):
            raise ValueError("messages: this model's chat template cannot show tool_calls.")
        return template.markup if conversation.shown_tools else None

    def _thinks(self, conversation: Conversation, marked: str, tokens: list[int]) -> bool | None:
        """Says whether the prompt leaves a thought open. With None, the reply may open one."""
        writer = self._writer
        if not (self._format.markup or isinstance(writer, V4 | V32) or writer.knows_thoughts):
            return False
        tail = marked.rstrip()  # some tokenizers spell the tags in several tokens
        awaited = self._tokenizer.awaited_end_of_thought(tokens)
        if awaited is not None or tail.endswith(START_OF_THOUGHT):
            return True
        return False if conversation.ending == "continue" or tail.endswith(END_OF_THOUGHT) else None

    @cached_property
    def _writer(self) -> "V4 | V32 | ChatTemplate":
        """Makes the prompt writer on first use, so that only chat needs a checkpoint's template."""
        if self._format.writer and not self._template:
            return self._format.writer
        from dsv4_jax.text.chat.template import ChatTemplate  # imports Jinja

        tags = (self._format.markup or JsonCalls()).tokens
        return ChatTemplate(self._tokenizer, self._template, tags)

    def _structure(
        self, conversation: Conversation, markup: Markup | None, opened: bool
    ) -> StructuredOutputsParams | None:
        """Returns the constraint on the reply, or None if it is free.

        Tool calls are held to a grammar only on request, since a grammar costs speed.
        """
        functions, (schema, regex, _) = conversation.callable_tools, conversation.answer
        if regex is not None:
            if functions:
                raise ValueError("A response_format of regex cannot be used with tools.")
            return StructuredOutputsParams(regex=regex)
        if not (markup and functions):
            json_schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
            return None if schema is None else StructuredOutputsParams(json=json_schema)
        choice, parallel = conversation.tool_choice, conversation.parallel_calls
        required = choice.mode == "required"
        limited = choice.names or any(tool.strict for tool in functions)
        if not (required or limited or not parallel or schema is not None):
            return None
        calls = Calls(functions, opened, required, parallel, schema)
        return StructuredOutputsParams(grammar=markup.grammar(calls, self._tokenizer))
