"""Defines the errors that callers catch. Importing them does not import JAX."""


class EngineError(RuntimeError):
    """Signals that the engine has failed or was shut down, and will serve nothing more."""


class ContextOverflow(ValueError):
    """Signals that a request does not fit `max_model_len` or the pool. The numbers count tokens."""

    def __init__(
        self, prompt_tokens: int, output_tokens: int, limit: int, limited_by_memory: bool = False
    ) -> None:
        super().__init__(prompt_tokens, output_tokens, limit, limited_by_memory)
        self.prompt_tokens, self.output_tokens, self.limit = prompt_tokens, output_tokens, limit
        self.limited_by_memory = limited_by_memory

    def __str__(self) -> str:
        subject = f"A prompt of {self.prompt_tokens} tokens and an output of {self.output_tokens}"
        if not self.output_tokens:
            subject = f"A context and continuation of {self.prompt_tokens} tokens"
        cause = ", which is all that the pool holds" if self.limited_by_memory else ""
        return f"{subject} exceed max_model_len, {self.limit}{cause}."
