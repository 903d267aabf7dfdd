"""Gathers a request's tokens, text and log-probabilities, and detects where each choice stops."""

import itertools
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from dsv4_jax import outputs
from dsv4_jax.engine.compiled_params import CompiledParams
from dsv4_jax.engine.errors import EngineError
from dsv4_jax.engine.masking import Constraint, constraints
from dsv4_jax.engine.routing import RoutingRecord
from dsv4_jax.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput, Score, Trace
from dsv4_jax.runtime.device import ChunkResult, RowScore, SequenceInputs
from dsv4_jax.sampling.params import WHOLE_VOCABULARY
from dsv4_jax.scheduler.sequence import Sequence
from dsv4_jax.text.prompts import Joined, Prompt
from dsv4_jax.text.stream import TextStream


class Request:
    """Holds one prompt and its `n` choices, and builds the outputs that the caller sees."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        compiled: CompiledParams,
        seed: int,
        max_length: int,
        prompt_hashes: tuple[bytes, ...],
        replay: Trace | None = None,
        trace: Trace | None = None,
    ) -> None:
        self.id, self.prompt, self.params = request_id, prompt, (params := compiled.params)
        self.compiled = compiled
        self.arrival_time = time.monotonic()
        self.cached_tokens: int | None = None  # None until the request is first admitted
        self.handing_off = False  # its choices have ended, but the tiers have yet to answer
        self.kv_transfer_params: dict[str, Any] | None = None  # the outcome of that
        self.scored_by: str | None = None  # the version of the weights that scored the prompt
        self._split_choices: Callable[[list[np.ndarray]], Any] | None = None
        self._reported = False
        self._prompt_logprobs: list[Logprobs] = []  # from `prompt.first_scored` on
        length = len(prompt.tokens)
        self._generates = max_length > length
        scored = range(prompt.first_scored - 1, 0 if params.prompt_logprobs is None else length - 1)
        self._scored = scored
        self.choices = []
        for index, constraint in enumerate(constraints(compiled, prompt.tokens)):
            output: list[int] = []
            sequence = Sequence(
                tokens=Joined(prompt.tokens, output),
                output=output,
                prompt_length=length,
                max_length=max_length,
                unscored=scored if index == 0 else range(0),  # the choices share one prompt
                masked=constraint is not None,
                traced=bool(replay or trace),
                priority=params.priority,
                salt=prompt.salt,
                adapter=compiled.adapter_digest,
                prompt_hashes=prompt_hashes,
            )
            masks = [constraint.first_mask] if constraint else []
            inputs = SequenceInputs(params, seed, index, compiled.lists, masks, replay, trace)
            inputs.adapter = compiled.adapter
            self.choices.append(choice := Choice(self, sequence, inputs))
            choice.constraint = constraint

    @property
    def finished(self) -> bool:
        return not self.handing_off and all(choice.finish_reason for choice in self.choices)

    @property
    def reports_on_prompt(self) -> bool:
        """Says whether it returns a prompt's scores or choices, which a cached page cannot give."""
        return bool(self._scored or self._split_choices)

    def record_routing(self, split_choices: Callable[[list[np.ndarray]], Any]) -> None:
        """Has the outputs include their experts and picks, in the form that `split_choices` gives.

        Only the first choice records the prompt, so the others can share its pages.
        """
        start, length = self.params.routed_experts_prompt_start, len(self.prompt.tokens)
        if start > length:
            raise ValueError(f"routed_experts_prompt_start is past the prompt's {length} tokens.")
        self._split_choices = split_choices
        for index, choice in enumerate(self.choices):
            choice.record_from(max(start, length - 1) if index else start)

    def routing_of(self, choice: "Choice") -> tuple[Any, Any]:
        """Returns a finished choice's `routed_experts` and `picks`, each None if it has none."""
        own, first = choice.routing, self.choices[0].routing
        if not (own and first and self._split_choices and choice.finish_reason):
            return None, None
        if first.end < own.start:  # the first choice has not got through the prompt
            return None, None
        end = choice.sequence.prompt_length + choice.generated - 1
        return self._split_choices(first.blocks(min(own.start, end)) + own.blocks(end))

    def restart_prompt(self) -> None:
        """Drops the results of a prompt that is under way, so that they mix no two versions."""
        first = self.choices[0]
        if not (first.generated or first.finish_reason or self._reported):
            self._prompt_logprobs, first.sequence.unscored = [], self._scored
            if first.routing:
                first.record_from(first.routing.start)

    def add_prompt_scores(self, scores: list[RowScore], weight_version: str) -> None:
        if not scores:
            return
        self.scored_by = weight_version
        start = self.prompt.first_scored + len(self._prompt_logprobs)
        scored = zip(self.prompt.tokens[start : start + len(scores)], scores, strict=True)
        top_count = self.params.prompt_logprobs
        self._prompt_logprobs += [self.describe(token, score, top_count) for token, score in scored]

    def describe(self, token: int, score: RowScore, top_count: int | None) -> Logprobs:
        """Returns one position's log-probabilities: that of `token`, then the `top_count` best."""
        decode = self.compiled.decode_token
        if score.whole_row is None:
            ranked = zip(score.top_tokens, score.top_logprobs, itertools.count(1), strict=False)
            best = ((top, Logprob(value, rank, decode(top))) for top, value, rank in ranked)
        else:
            vocabulary = outputs.VocabularyLogprobs(score.whole_row, decode)
            if top_count == WHOLE_VOCABULARY:
                return vocabulary
            best = (item for item in vocabulary.items())
        chosen = Logprob(score.logprob, score.rank, decode(token))
        return {token: chosen} | dict(itertools.islice(best, top_count))

    def output(self) -> RequestOutput:
        """Returns the whole output so far, as a copy that later steps do not change."""
        return self._output([choice.output() for choice in self.choices], opening=True)

    def take_delta(self) -> RequestOutput | None:
        """Returns what the choices have added since the last call, or None if there is nothing.

        The first delta carries `prompt_logprobs`, and so is held back until they are complete, and
        for the prompt's experts and picks. The last is held back until any handoff has ended.
        """
        routing = self.choices[0].routing
        lacks_routing = routing and routing.end < len(self.prompt.tokens) - 1
        lacks_scores = len(self._prompt_logprobs) < len(self._scored)
        if ((lacks_routing or lacks_scores) and not self.finished) or self.handing_off:
            return None
        if not (choices := [delta for choice in self.choices if (delta := choice.take_delta())]):
            return None
        opening, self._reported = not self._reported, True
        # A scoring request returns its log-probabilities through `score` instead.
        return self._output(choices, opening=opening and self._generates)

    def score(self) -> Score:
        """Returns the `Score` of a scoring request that has finished."""
        if self.choices[0].finish_reason == "error":
            raise FloatingPointError(f"The model gave NaN or infinity for request {self.id}.")
        if self.choices[0].finish_reason == "abort":
            raise EngineError(f"Request {self.id} was aborted before it had been scored.")
        tokens = self.prompt.tokens[self.prompt.first_scored :]
        rows = self._prompt_logprobs
        chosen = [row[token] for token, row in zip(tokens, rows, strict=True)]
        score = Score(
            token_ids=np.array(tokens, np.int32),
            logprobs=np.array([entry.logprob for entry in chosen], np.float32),
            ranks=np.array([entry.rank for entry in chosen], np.int32),
            num_cached_tokens=self.cached_tokens or 0,
            trace=self.choices[0].inputs.trace,
            weight_version=self.scored_by,
        )
        if count := self.params.prompt_logprobs:
            best = zip(*(outputs.best_as_arrays(row, count) for row in rows), strict=True)
            score.top_token_ids, score.top_logprobs = map(np.stack, best)
        return score

    def _output(self, choices: list[CompletionOutput], *, opening: bool) -> RequestOutput:
        scored: list[Logprobs | None] | None = None
        if opening and self.params.prompt_logprobs is not None:
            scored = [*[None] * self.prompt.first_scored, *self._prompt_logprobs]
            scored += [None] * (len(self.prompt.tokens) - len(scored))  # if it ended before them
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=cast(list[int], self.prompt.tokens),  # Joined only if it is scored
            prompt_logprobs=scored,
            outputs=choices,
            finished=self.finished,
            num_cached_tokens=self.cached_tokens or 0,
            kv_transfer_params=self.kv_transfer_params,
        )


class Choice:
    """Holds one of a request's `n` outputs: its sequence, text, log-probabilities and timings."""

    def __init__(self, request: Request, sequence: Sequence, inputs: SequenceInputs) -> None:
        self.request, self.sequence, self.inputs = request, sequence, inputs
        self.constraint: Constraint | None = None
        self.routing: RoutingRecord | None = None
        self.finish_reason: str | None = None
        self.last_token_time = request.arrival_time
        self.admission_time = self.first_token_time = 0.0  # 0 until each has happened
        self._stop_reason: int | str | None = None
        self._logprobs: list[Logprobs] = []
        self._cumulative_logprob = 0.0
        self._versions: list[tuple[str, int]] = []  # of the weights, each with its first token
        self.constraint_error: str | None = None
        self._reported = 0, 0, False  # tokens and characters reported, and whether the finish was
        params = request.params
        self._stream = TextStream(params.stop or (), include_stop=params.include_stop_str_in_output)

    @property
    def generated(self) -> int:
        return len(self.sequence.output)

    def record_from(self, position: int) -> None:
        self.routing, self.sequence.unrecorded = RoutingRecord(position), position

    def add_routing(self, result: ChunkResult) -> None:
        """Records the choices of a chunk's rows, before its new tokens are added."""
        if self.routing is None or result.choices is None:
            return
        chunk, accepted = result.chunk, max(0, len(result.tokens) - 1)
        certain = len(chunk.tokens) - chunk.drafts
        # A chunk that samples was planned before its step learnt how many drafts had been accepted.
        length = self.sequence.prompt_length + self.generated
        start = length - certain if chunk.samples else chunk.start
        self.routing.add(start, result.choices[: certain + accepted])
        self.sequence.unrecorded = self.routing.end

    def add_token(self, token: int, score: RowScore | None, weight_version: str) -> None:
        """Appends a sampled token, and finishes the choice at a stop or at its length limit."""
        compiled, params = self.request.compiled, self.request.params
        if not self._versions or self._versions[-1][0] != weight_version:
            self._versions.append((weight_version, self.generated))
        self.sequence.output.append(token)
        if score:
            self._logprobs.append(self.request.describe(token, score, params.logprobs))
            self._cumulative_logprob += score.logprob

        stops, stop_string = token in compiled.stop_ids, None
        if compiled.tokenizer and (params.include_stop_str_in_output or not stops):
            token_bytes = compiled.tokenizer.token_bytes(token, params.skip_special_tokens)
            may_stop = self.generated > params.min_tokens
            stop_string = self._stream.push(token_bytes, may_stop=may_stop)
        if stop_string:
            self.finish("stop", stop_string)
        elif stops:
            self.finish("stop", None if token in compiled.end_ids else token)
        elif self.sequence.prompt_length + self.generated == self.sequence.max_length:
            self.finish("length")

    def finish(self, reason: str, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self._stop_reason = reason, stop_reason
        self.constraint = None  # frees the grammar's matcher, which can be large
        self.inputs.masks = []
        self._stream.close()

    def take_delta(self) -> CompletionOutput | None:
        """Returns what was added since the last call, or None if nothing has changed."""
        before = self._reported
        self._reported = self.generated, len(self._stream.text), self.finish_reason is not None
        return None if self._reported == before else self.output(*before[:2])

    def output(self, first_token: int = 0, first_character: int = 0) -> CompletionOutput:
        scored = self.request.params.logprobs is not None
        routed_experts, picks = self.request.routing_of(self)
        return CompletionOutput(
            index=self.inputs.choice,
            text=self._stream.text[first_character:],
            token_ids=self.sequence.output[first_token:],
            cumulative_logprob=self._cumulative_logprob if scored else None,
            logprobs=self._logprobs[first_token:] if scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            constraint_error=self.constraint_error,
            weight_versions=self._version_spans(),
            routed_experts=routed_experts,
            picks=picks,
        )

    def _version_spans(self) -> list[outputs.WeightVersionSpan]:
        bounds = itertools.pairwise([*self._versions, ("", self.generated)])
        return [outputs.WeightVersionSpan(name, start, end) for (name, start), (_, end) in bounds]
