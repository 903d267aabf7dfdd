"""Writes log-probabilities in JSON, each as the double that equals the model's float32."""

import math
from collections.abc import Sequence
from contextlib import suppress

from dsv4_jax import Logprob
from dsv4_jax.outputs import Logprobs, best_of
from dsv4_jax.text.tokenizer import Tokenizer
from serving.rest.bodies import Json
from serving.rest.encoding import Array

Positions = Sequence[Logprobs | None]  # a prompt's first token has none

IMPOSSIBLE = -9999.0  # JSON has no -inf, and this is what OpenAI sends


class TokenNamer:
    """Gives different tokens different names, since names are the keys of `top_logprobs`."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids
        self._names: dict[int, str] = {}

    def spelling(self, token: int, skip_special_tokens: bool = False) -> bytes:
        return self._tokenizer.token_bytes(token, skip_special_tokens) if self._tokenizer else b""

    def name(self, token: int) -> str:
        if token not in self._names:
            self._names[token] = self._name(token)
        return self._names[token]

    def _name(self, token: int) -> str:
        if self._as_ids or not (spelt := self.spelling(token)):
            return f"token_id:{token}"
        if self._tokenizer and token not in self._tokenizer.second_spellings:
            with suppress(UnicodeDecodeError):
                return spelt.decode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def completion_logprobs(
    tokens: Sequence[int], positions: Positions, namer: TokenNamer
) -> dict[str, Array]:
    """Returns a completion's `logprobs`, apart from `text_offset`.

    Each token is always among its own `top_logprobs`.
    """
    return {
        "tokens": Array(map(namer.name, tokens)),
        "token_logprobs": Array(
            _value(position[token]) if position else None
            for token, position in zip(tokens, positions, strict=True)
        ),
        "top_logprobs": Array(
            {namer.name(token): _value(it) for token, it in position.items()} if position else None
            for position in positions
        ),
    }


def chat_logprobs(
    tokens: Sequence[int], positions: Sequence[Logprobs], top: int, namer: TokenNamer
) -> Json:
    """Returns a chat's `logprobs` for every token, those of reasoning and tool calls too."""

    def entry(token: int, logprob: Logprob) -> Json:
        spelt = list(namer.spelling(token))
        return {"token": namer.name(token), "logprob": _value(logprob), "bytes": spelt}

    content = Array(
        entry(token, position[token])
        | {"top_logprobs": [entry(*pair) for pair in best_of(position, top)]}
        for token, position in zip(tokens, positions, strict=True)
    )
    return {"content": content, "refusal": None}


def prompt_logprobs(positions: Positions) -> Array:
    """Returns a prompt's log-probabilities keyed by token id, as vLLM has them."""

    def entry(it: Logprob) -> Json:
        return {"logprob": _value(it), "rank": it.rank, "decoded_token": it.decoded_token}

    return Array(
        {str(token): entry(logprob) for token, logprob in position.items()} if position else None
        for position in positions
    )


def _value(logprob: Logprob) -> float:
    return IMPOSSIBLE if logprob.logprob == -math.inf else logprob.logprob
