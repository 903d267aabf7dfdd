"""Defines what a request asks of the sampler. Names and meanings are vLLM's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dsv4_jax.config.checks import check_integer, check_number
from dsv4_jax.config.kv_transfer import TransferParams

WHOLE_VOCABULARY = -1  # as `logprobs` or `prompt_logprobs`
WHAT_FITS = -1  # as `truncate_prompt_tokens`
GREEDY_BELOW = 1e-5
RAW, PROCESSED = LOGPROBS_MODES = "raw_logprobs", "processed_logprobs"
LARGEST_FACTOR = 1e20  # for a bias or a penalty: beyond it, a logit could overflow float32
CONSTRAINTS = "json", "regex", "choice", "grammar", "json_object"

# The integer options, each with its least value if it has one. The optional ones may be None.
_INTEGERS = {"n": 1, "top_k": -1, "min_tokens": 0, "priority": None}
_INTEGERS["routed_experts_prompt_start"] = 0
_OPTIONAL_INTEGERS = {"seed": None, "max_tokens": 1, "truncate_prompt_tokens": WHAT_FITS}
_OPTIONAL_INTEGERS |= dict.fromkeys(("logprobs", "prompt_logprobs"), WHOLE_VOCABULARY)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Constrains the form of the output. Set exactly one of the first five fields."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    json_object: bool | None = None
    after_reasoning: bool = True  # reasoning that the prompt leaves open is not constrained
    may_start_reasoning: bool = False  # nor is reasoning with which the output begins

    def __post_init__(self) -> None:
        given = [name for name in CONSTRAINTS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise ValueError(
                f"structured_outputs needs exactly one of {', '.join(CONSTRAINTS)}; got {given}."
            )
        kinds: dict[str, Any] = {"json": str | dict, "choice": list | tuple, "json_object": bool}
        name, value = self.constraint
        if not isinstance(value, kinds.get(name, str)):
            raise ValueError(f"structured_outputs.{name} cannot be {value!r}.")
        if name == "choice" and not (value and all(isinstance(each, str) for each in value)):
            raise ValueError("structured_outputs.choice must hold at least one string.")

    @property
    def constraint(self) -> tuple[str, Any]:
        """Returns the name and value of the one constraint that is set."""
        values = ((name, getattr(self, name)) for name in CONSTRAINTS)
        return next((name, value) for name, value in values if value not in (None, False))


@dataclass(kw_only=True)
class SamplingParams:
    """Says how to continue a prompt, when to stop, and which log-probabilities to report.

    Logits pass through `allowed_token_ids`, `bad_words`, `structured_outputs`, `logit_bias`,
    `min_tokens`, the penalties, `temperature`, `min_p`, `top_k` and `top_p`, in that order. Raw
    log-probabilities are from before all of these, and processed ones from after. A prompt's are
    always raw.
    """

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 is off
    min_p: float = 0.0
    seed: int | None = None  # None or -1 draws one from the `LLM`'s own seed
    presence_penalty: float = 0.0  # on tokens of the output
    frequency_penalty: float = 0.0  # on tokens of the output, for each time they appear
    repetition_penalty: float = 1.0  # on tokens of the prompt or the output
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None  # the token that would complete one is never drawn
    structured_outputs: StructuredOutputsParams | None = None

    truncate_prompt_tokens: int | None = None  # keeps the last so many; -1 keeps as many as fit
    priority: int = 0  # lower runs sooner

    max_tokens: int | None = 16  # None runs to `max_model_len`
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False

    logprobs: int | None = None  # this many of the best, beside the token itself; -1 for all
    prompt_logprobs: int | None = None
    logprobs_mode: str = RAW
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    routed_experts_prompt_start: int = 0  # the first position whose experts and picks are returned

    extra_args: dict[str, Any] | None = None  # only {"kv_transfer_params": {...}}

    def __post_init__(self) -> None:
        self.seed = None if self.seed == -1 else self.seed
        self._copy_collections()
        for name, least in (_INTEGERS | _OPTIONAL_INTEGERS).items():
            if (value := getattr(self, name)) is not None or name in _INTEGERS:
                check_integer(name, value, least)
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens must be -1, or at least 1, got 0.")
        self._check_sampling()
        self._check_output()
        self._check_structure()
        TransferParams.of(self.extra_args)

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def inverse_temperature(self) -> float:
        """Returns the factor of the logits. It is never 0, since 0 * inf is NaN."""
        return 1.0 if self.greedy else max(1 / float(self.temperature), 1e-30)

    def _copy_collections(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        words = self.bad_words
        self.bad_words = [words] if isinstance(words, str) else _listed("bad_words", words)
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise ValueError("logit_bias must map token ids to numbers.")
            tokens = _token_ids("logit_bias", self.logit_bias)
            self.logit_bias = dict(zip(tokens, self.logit_bias.values(), strict=True))

    def _check_sampling(self) -> None:
        check_number("temperature", self.temperature, 0, math.inf, "[)")
        check_number("top_p", self.top_p, 0, 1, "(]")
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        factors = 1 / LARGEST_FACTOR, LARGEST_FACTOR
        check_number("repetition_penalty", self.repetition_penalty, *factors)
        for token, bias in (self.logit_bias or {}).items():
            if not (type(bias) is float and bias <= LARGEST_FACTOR):  # fast path for long lists
                check_number(f"logit_bias[{token}]", bias, -math.inf, LARGEST_FACTOR)
        if self.allowed_token_ids == []:
            raise ValueError("allowed_token_ids is empty; use None to allow every token.")
        if not all(isinstance(word, str) and word.strip() for word in self.bad_words or ()):
            raise ValueError("bad_words must hold strings that are not blank.")
        if self.greedy and self.n > 1:
            raise ValueError(f"n must be 1 at temperature 0, got {self.n}.")

    def _check_output(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})."
            )
        if (mode := self.logprobs_mode) not in LOGPROBS_MODES:
            raise ValueError(f"logprobs_mode must be {RAW} or {PROCESSED}, got {mode!r}.")
        if not all(isinstance(stop, str) and stop for stop in self.stop or ()):
            raise ValueError(f"stop must hold strings that are not empty, got {self.stop!r}.")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True.")

    def _check_structure(self) -> None:
        if self.structured_outputs is None:
            return
        if not isinstance(self.structured_outputs, StructuredOutputsParams):
            raise ValueError("structured_outputs must be a StructuredOutputsParams.")
        conflicts = {
            "allowed_token_ids": self.allowed_token_ids,
            "a logit_bias of -inf": -math.inf in (self.logit_bias or {}).values(),
            "min_tokens": self.min_tokens,
            "ignore_eos": self.ignore_eos,
        }
        if conflict := next((name for name, value in conflicts.items() if value), None):
            raise ValueError(
                f"structured_outputs cannot be used with {conflict}: no token might suit both."
            )


def _listed(name: str, values: Any) -> list[Any]:
    if values is not None and not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, got {values!r}.")
    return [] if values is None else list(values)


def _token_ids(name: str, values: Any) -> list[int]:
    tokens = _listed(name, values)
    if set(map(type, tokens)) <= {int} and min(tokens, default=0) >= 0:
        return tokens  # fast path: no check for each token
    for token in tokens:
        if type(token) is not int or token < 0:
            check_integer(f"A token id in {name}", token, least=0)
    return [int(token) for token in tokens]
