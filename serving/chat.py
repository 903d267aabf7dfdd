"""Chat for every front: `deepseek-recipe` reads a protocol's request, and parses the reply."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import deepseek_recipe as recipe

from dsv4_jax import CompletionOutput, RequestOutput, SamplingParams, StructuredOutputsParams
from dsv4_jax.text.arguments import Function
from dsv4_jax.text.chat import (
    Message,
    RecipeEncoder,
    Thinking,
    recipe_errors,
    recipe_messages,
)
from dsv4_jax.text.formats import CHAT_FORMATS, ChatEncoder
from dsv4_jax.text.template import ChatTemplate
from dsv4_jax.text.tokenizer import END_OF_THOUGHT, Tokenizer
from dsv4_jax.text.tool_grammar import Calls, GlmTags, token_rules
from serving import protocols
from serving.glm_calls import DSML_TOKENS, GlmCalls

NO_EFFORT = "none"


class Demands(NamedTuple):
    """What a request may ask of the reply's form, and the recipe does not read."""

    one_call: bool = False
    some_call: bool = False
    schema: dict[str, Any] | None = None
    strict_tools: Collection[str] = ()


def take_strict(tools: Sequence[Any] | None) -> tuple[list[Any] | None, list[Any]]:
    """The tools without `strict`, and the names of those that had it.

    The recipe would cut a strict schema down to what DeepSeek's hosted API can enforce.
    """
    plain, names = copy.deepcopy(list(tools or ())), []
    for function in (tool.get("function", tool) for tool in plain):
        if isinstance(function, dict) and function.get("strict") is True:
            del function["strict"]
            names.append(function.get("name"))
    return plain or None, names


class Turn(NamedTuple):
    """A conversation, ready for the engine."""

    converted: recipe.ConversationRequest
    parsing: recipe.ParsingOptions
    tokens: list[int]
    structure: StructuredOutputsParams | None
    end_of_thought: int | None  # if the reply opens with reasoning
    glm_functions: Sequence[Function]  # those that the reply may call in GLM's markup

    def prompt(self, cache_salt: str | None) -> dict[str, Any]:
        return {"prompt_token_ids": self.tokens, "cache_salt": cache_salt}

    def constrain(self, params: SamplingParams) -> SamplingParams:
        if self.structure and params.structured_outputs:
            raise ValueError("structured_outputs cannot join a response format or enforced tools.")
        structure = self.structure or params.structured_outputs
        return dataclasses.replace(params, structured_outputs=structure)


class Chats:
    def __init__(
        self,
        tokenizer: Tokenizer,
        default: Thinking,
        check_text: Callable[[str], None],
        family: str = "deepseek_v4",
    ) -> None:
        self._tokenizer, self._default, self._check_text = tokenizer, default, check_text
        self._format = CHAT_FORMATS[family]
        if self._format.recipe_model:  # a template has a default of its own
            self._default = default._replace(on=bool(default.on))
            self._encoder.check(default)
        if default.effort is not None or default.variables:  # what is not known is refused now
            self.read_messages([{"role": "user", "content": "Hi"}], Thinking(on=True), Demands())

    @cached_property
    def _encoder(self) -> ChatEncoder:
        """A checkpoint that lacks its template can serve all but chat."""
        return self._format.encoder(self._tokenizer)

    def thinking(self, asked: Thinking) -> Thinking:
        """Naming an effort turns thinking on. What is left open comes from the server's default."""
        default = self._default
        variables = {**default.variables, **asked.variables}
        if asked.effort == NO_EFFORT:
            return Thinking(False, None, variables)
        on = (bool(asked.effort) or default.on) if asked.on is None else asked.on
        return Thinking(on, asked.effort or (None if on is False else default.effort), variables)

    def read_messages(
        self,
        messages: Sequence[Message],
        asked: Thinking,
        demands: Demands,
        **fields: Any,
    ) -> Turn:
        """`fields` are others of Chat Completions, such as `tools`."""
        tools, strict = take_strict(given := fields.get("tools"))
        fields |= {"messages": recipe_messages(messages), "tools": tools}
        demands = demands._replace(strict_tools=strict)
        return self.read(recipe.ChatCompletionRequest, fields, asked, demands, given or ())

    def read(
        self,
        protocol: Any,  # one of the recipe's three kinds of request
        fields: dict[str, Any],
        asked: Thinking,
        demands: Demands,
        chat_tools: Sequence[Any] = (),  # of Chat Completions, as they were given
    ) -> Turn:
        encoder, thinking = self._encoder, self.thinking(asked)
        encoder.check(thinking)
        if isinstance(encoder, RecipeEncoder):
            converted = protocols.convert(protocol, fields | {"model": encoder.model}, thinking)
            tokens, parsing = self._by_recipe(encoder, converted), converted.parsing_options
        else:
            # The recipe takes a forced tool_choice only when it is not thinking.
            converted = protocols.convert(protocol, fields, Thinking(on=False))
            messages = protocols.chat_messages(protocol, fields)
            tools = protocols.chat_tools(converted.conversation.tools, chat_tools)
            tokens = self._by_template(encoder, messages, tools, thinking)
            parsing = self._template_parsing(converted, tokens)

        conversation = converted.conversation
        if not conversation.tools and (
            demands.some_call or fields.get("tool_choice") == "required"
        ):
            raise ValueError("tool_choice asks for a call, but there are no tools.")
        functions = [
            Function(
                it.name, it.parameters or {}, bool(it.strict or it.name in demands.strict_tools)
            )
            for it in conversation.tools
        ]
        stage = parsing.thinking_initial_stage
        reasons = stage is not None and stage.starts_in_reasoning()
        return Turn(
            converted,
            parsing,
            tokens,
            self._structure(conversation, functions, parsing.starts_in_tool_calls, demands),
            self._tokenizer.token_id(END_OF_THOUGHT) if reasons else None,
            functions if isinstance(self._format.markup, GlmTags) else (),
        )

    def _by_recipe(
        self, encoder: RecipeEncoder, converted: recipe.ConversationRequest
    ) -> list[int]:
        self._check_text(encoder.text(converted.conversation))
        with recipe_errors():
            return encoder.tokens(converted.conversation)

    def _by_template(
        self, template: ChatTemplate, messages: list[Any], tools: list[Any], thinking: Thinking
    ) -> list[int]:
        if tools:  # without its tokens, the calls are in a markup that nothing here can parse
            token_rules(self._format.markup.tokens, self._tokenizer)
        pieces = template.render(messages, tools, thinking)
        self._check_text("".join(pieces))
        return template.tokens(pieces)

    def _template_parsing(
        self, converted: recipe.ConversationRequest, tokens: list[int]
    ) -> recipe.ParsingOptions:
        """Only the prompt tells whether the template has opened a thought."""
        stages, conversation = recipe.ThinkingInitialStage, converted.conversation
        thinks = self._tokenizer.awaited_end_of_thought(tokens) is not None
        stage = stages.ReasoningStart if thinks else None
        if conversation.messages[-1].prefix:
            stage = stages.ReasoningContinuation if thinks else stages.ContentContinuation
        return recipe.ParsingOptions(
            parse_tool_calls=bool(conversation.tools),
            parse_json_output=converted.parsing_options.parse_json_output,
            thinking_initial_stage=stage,
            special_tokens=DSML_TOKENS if isinstance(self._format.markup, GlmTags) else None,
        )

    def _structure(
        self,
        conversation: recipe.Conversation,
        tools: Sequence[Function],
        opened: bool,
        demands: Demands,
    ) -> StructuredOutputsParams | None:
        """Tool calls are held to a grammar only on request, since a grammar costs speed."""
        if (regex := conversation.response_regex) is not None:
            if tools:
                raise ValueError("A response_format of regex cannot be used with tools.")
            return StructuredOutputsParams(regex=regex)
        schema = conversation.response_schema if demands.schema is None else demands.schema
        if conversation.response_format == "json_object":
            schema = {"type": "object"}
        if not tools:
            return None if schema is None else StructuredOutputsParams(json=schema)

        required = demands.some_call or conversation.tool_choice == "required"
        strict = any(tool.strict for tool in tools)
        if not (required or strict or demands.one_call or schema is not None):
            return None
        calls = Calls(tools, opened, required, not demands.one_call, schema)
        return StructuredOutputsParams(grammar=self._format.markup.grammar(calls, self._tokenizer))


class Reply:
    """Parses one choice's text into the events of the protocol that `generator` writes.

    It is given text and not tokens, so stops and characters are cut as in the Python API.
    """

    def __init__(self, turn: Turn, generator: Any) -> None:
        self.tokens = self.reasoning_tokens = 0
        self.stop_string: str | None = None
        self._end_of_thought = turn.end_of_thought
        self._parser = recipe.StreamProcessor(generator, turn.parsing)
        thinks = turn.end_of_thought is not None
        self._calls = GlmCalls(turn.glm_functions, thinks) if turn.glm_functions else None

    def push(self, news: RequestOutput, choice: CompletionOutput) -> list[Any]:
        chunks = []
        if not self.tokens:
            usage = recipe.PromptUsage(
                prompt_tokens=len(news.prompt_token_ids),
                prompt_cache_hit_tokens=news.num_cached_tokens,
            )
            chunks.append(recipe.InferenceChunk.ready(prompt_usage=usage))
        text = self._calls.push(choice.text, choice.finish_reason) if self._calls else choice.text
        chunks.append(recipe.InferenceChunk.text(text, len(choice.token_ids)))
        if choice.finish_reason:
            reasons = recipe.InferenceFinishReason
            reason = reasons.Stop if choice.finish_reason == "stop" else reasons.Length
            chunks.append(recipe.InferenceChunk.finish(reason))
            self.stop_string = choice.stop_reason if isinstance(choice.stop_reason, str) else None
        self._count(choice.token_ids)
        return [event for chunk in chunks for event in self._parser.push(chunk)]

    def _count(self, tokens: list[int]) -> None:
        self.tokens += len(tokens)
        if self._end_of_thought in tokens:
            self.reasoning_tokens += tokens.index(self._end_of_thought)
            self._end_of_thought = None
        elif self._end_of_thought is not None:
            self.reasoning_tokens += len(tokens)


def chat_reply(turn: Turn, name: str, model: str) -> Reply:
    """In the events of Chat Completions."""
    return Reply(turn, recipe.ChatCompletionRequest.chunk_generator(turn.converted, name, model))
