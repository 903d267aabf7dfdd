"""Does, once for a whole call, the work that `SamplingParams` need before any token is drawn."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dsv4_jax.config.kv_transfer import TransferParams
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.engine import limits
from dsv4_jax.runtime.adapters import PackedAdapter
from dsv4_jax.sampling.controls import TokenLists, token_lists
from dsv4_jax.sampling.masks import free_mask, without
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.text.bad_words import BadWords
from dsv4_jax.text.grammar import Grammar, compile_grammar
from dsv4_jax.text.tokenizer import Tokenizer


class CompiledParams(NamedTuple):
    """Holds the read-only form of `SamplingParams` that a call's prompts and choices share."""

    params: SamplingParams
    tokenizer: Tokenizer | None  # None if the output is not to be detokenised
    decode_token: Callable[[int], str | None]  # gives `Logprob.decoded_token`
    end_ids: frozenset[int]  # the model's end-of-sequence tokens; empty with `ignore_eos`
    stop_ids: frozenset[int]  # `end_ids` and `stop_token_ids`
    lists: TokenLists | None  # None if the sampler needs no rules
    grammar: Grammar | None
    bad_words: BadWords | None  # None unless masks must take them into account
    allowed: np.ndarray | None  # with `bad_words`, the mask of the tokens that are ever allowed
    transfer: TransferParams
    adapter: PackedAdapter | None = None

    def with_adapter(self, adapter: PackedAdapter | None) -> "CompiledParams":
        return self._replace(adapter=adapter) if adapter else self

    @property
    def adapter_digest(self) -> bytes | None:
        return self.adapter.digest if self.adapter else None

    def handing_off(self) -> "CompiledParams":
        """Returns a copy that asks for the prompt's pages to be handed to another server."""
        return self._replace(transfer=self.transfer._replace(do_remote_decode=True))


def compile_params(
    params: SamplingParams,
    tokenizer: Tokenizer | None,
    decode_token: Callable[[int], str | None],
    config: ModelConfig,
) -> CompiledParams:
    """Checks and compiles `params`. Raises ValueError for options that the model cannot follow."""
    params = dataclasses.replace(params)  # checked again, and safe from later changes
    if not tokenizer and (params.stop or params.bad_words):
        needy = "stop strings" if params.stop else "bad_words"
        raise ValueError(f"{needy} need a tokenizer, and this checkpoint has none.")
    words = BadWords(params.bad_words, tokenizer) if params.bad_words and tokenizer else None
    banned = words.always_banned if words else set()
    limits.check_token_lists(params, banned, config)

    structure, allowed = params.structured_outputs, None
    grammar = compile_grammar(structure, tokenizer, config) if structure else None
    if words and (grammar or words.depends_on_output):
        allowed = without(free_mask(config.vocab_size), banned)
        if params.allowed_token_ids:
            allowed &= ~without(free_mask(config.vocab_size), params.allowed_token_ids)
        if grammar and not (grammar.mask & allowed).any():
            raise ValueError("bad_words ban every token with which structured_outputs can start.")
    end_ids = frozenset(() if params.ignore_eos else config.eos_token_ids)
    return CompiledParams(
        params=params,
        tokenizer=tokenizer if params.detokenize else None,
        decode_token=decode_token if params.detokenize else lambda token: None,
        end_ids=end_ids,
        stop_ids=end_ids.union(params.stop_token_ids or ()),
        lists=token_lists(params, config.eos_token_ids, banned),
        grammar=grammar,
        bad_words=None if allowed is None else words,
        allowed=allowed,
        transfer=TransferParams.of(params.extra_args),
    )
