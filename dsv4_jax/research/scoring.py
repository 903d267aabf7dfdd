"""Sends samples to one source, once or several times, and checks what comes back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dsv4_jax.config.checks import check_integer, error_context
from dsv4_jax.outputs import Score, Trace, TraceLevel, check_trace_level, replays_for
from dsv4_jax.research.arithmetic import arithmetic_of
from dsv4_jax.research.batches import in_batches
from dsv4_jax.research.runs import Run, checked
from dsv4_jax.research.samples import Prompts, Sample, read_samples
from dsv4_jax.research.sources.names import as_source
from dsv4_jax.research.sources.source import Source, is_llm
from dsv4_jax.research.sources.vocabulary import Vocabulary

BATCH = 64


def score(
    source: Any,
    prompts: Prompts,
    *,
    top_logprobs: int = 20,
    repeats: int = 1,
    trace: TraceLevel = False,
    replay: Run | Sequence[Trace | None] | None = None,
    tokenizer: Any = None,
) -> Run:
    """Scores `prompts` on `source`, `repeats` times.

    `source` is a name such as "nano,dtype=float32", or an object with the `score` of `LLM`.
    """
    check_options(top_logprobs, repeats, trace)
    resolved = as_source(source)
    vocabulary = Vocabulary.of([resolved], tokenizer)
    samples = read_samples(prompts, vocabulary)
    if isinstance(replay, Run):
        replay = traces_of(replay.select(samples))
    with resolved.open(bool(trace or replay), vocabulary.local) as opened:
        return Sender(resolved, opened, samples, top_logprobs).run(repeats, trace, replay)


def check_options(top_logprobs: int, repeats: int, trace: TraceLevel) -> None:
    check_integer("top_logprobs", top_logprobs, least=-1)
    check_integer("repeats", repeats, least=1)
    check_trace_level(trace)


def traces_of(run: Run) -> list[Trace | None]:
    """Returns each sample's trace for a replay, and raises ValueError if one has no choices."""
    if not all(each.trace and (each.trace.experts or each.trace.picks) for each in run.scores):
        cause = "was not traced, or has neither experts nor an indexer"
        raise ValueError(f"{run.name} has no choices to replay: it {cause}.")
    return [each.trace for each in run.scores]


class Sender:
    """Sends a fixed list of samples to an open source."""

    def __init__(self, source: Source, opened: Any, samples: list[Sample], top: int) -> None:
        self._name, self._remote, self._samples = source.name, bool(source.server), samples
        quiet = {"use_tqdm": False} if is_llm(opened) else {}
        self._score = partial(opened.score, top_logprobs=top, **quiet)
        self._arithmetic = arithmetic_of(opened)

    def run(
        self, repeats: int, trace: TraceLevel, replay: Sequence[Trace | None] | None = None
    ) -> Run:
        """Sends the samples together, then one at a time, then in other batch sizes, backwards.

        A server that is not batch-invariant shows its noise only when the batch changes.
        """
        forced = replays_for(replay, len(self._samples))
        # Longest first, so that one that is too long is refused before any work is done.
        order = sorted(range(len(forced)), key=lambda index: -len(self._samples[index]))
        sends = [self._send(order, BATCH, trace, forced)]
        for repeat in range(1, repeats):
            size = min(BATCH, 4 ** (repeat - 1))
            backwards = order[::-1]
            if repeat > 1 and len(order) <= size:  # only copies can make the batch differ
                backwards, size = backwards * repeat, len(order) * repeat
            sends.append(self._send(backwards, size, False, forced))
        return Run(self._name, self._samples, sends, self._arithmetic)

    def _send(
        self, order: list[int], size: int, trace: TraceLevel, forced: Sequence[Trace | None]
    ) -> list[Score]:
        def send(indices: Sequence[int]) -> list[Score]:
            batch = [self._samples[index] for index in indices]
            # Only what is used is passed, so that a plain scorer need not know of traces.
            options: dict[str, Any] = {"trace": trace} if trace else {}
            if any(forced):
                options["replay"] = [forced[index] for index in indices]
            contexts = [list(sample.context) for sample in batch]
            return self._score(contexts, [list(sample.continuation) for sample in batch], **options)

        if self._remote and (trace or any(forced)):
            size = 1  # a server limits the bytes of a call
        wheres = [f"{sample.where}, in {self._name}" for sample in self._samples]
        scores = in_batches(send, order, size, wheres, f"Scoring with {self._name}")
        for index, (sample, where) in enumerate(zip(self._samples, wheres, strict=True)):
            with error_context(where):
                scores[index] = checked(scores[index], sample)
                if trace and not scores[index].trace:
                    raise ValueError("A trace was asked for, and none came back.")
        return scores
