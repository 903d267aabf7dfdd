"""Parses and counts one choice of a chat, for whichever protocol will report it."""

from dsv4_jax import CompletionOutput
from dsv4_jax.text.chat.conversation import Delta
from dsv4_jax.text.formats import ChatPrompt


class Reply:
    """Parses one choice into deltas, and counts its tokens.

    It parses text and not tokens, so stops and characters are cut as in the Python API.
    """

    def __init__(self, prompt: ChatPrompt, include_reasoning: bool = True) -> None:
        self._include_reasoning = include_reasoning
        self.tokens = self.reasoning_tokens = 0
        self.calls = 0  # the tool calls that have begun
        self.finish_reason: str | None = None  # as in Chat Completions
        self.stop_string: str | None = None
        self._start_of_thought, self._end_of_thought = (
            prompt.start_of_thought,
            prompt.end_of_thought,
        )
        self._parser = prompt.parser()

    def push(self, choice: CompletionOutput) -> list[Delta]:
        """Takes what a choice has added, and returns it parsed."""
        deltas = self._parser.push(choice.text, choice.finish_reason)
        self.calls += sum(delta.kind == "call" for delta in deltas)
        if choice.finish_reason == "stop":
            self.finish_reason = "tool_calls" if self.calls else "stop"
            self.stop_string = choice.stop_reason if isinstance(choice.stop_reason, str) else None
        elif choice.finish_reason:
            self.finish_reason = "abort" if choice.finish_reason == "abort" else "length"
        self._count(choice.token_ids)
        return [delta for delta in deltas if self._include_reasoning or delta.kind != "reasoning"]

    def _count(self, tokens: list[int]) -> None:
        if tokens and not self.tokens and self._start_of_thought not in (None, tokens[0]):
            self._end_of_thought = None  # it could have opened a thought, and has not
        self.tokens += len(tokens)
        if self._end_of_thought in tokens:
            self.reasoning_tokens += tokens.index(self._end_of_thought)
            self._end_of_thought = None
        elif self._end_of_thought is not None:
            self.reasoning_tokens += len(tokens)
