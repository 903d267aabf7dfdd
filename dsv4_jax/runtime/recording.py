"""Packs the forced choices that go into a traced step, and records what comes out."""

from collections.abc import Iterator

import numpy as np

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.layer import Choices
from dsv4_jax.model.replay import checked_experts, checked_picks, choice_widths
from dsv4_jax.outputs import Trace, TraceLevel
from dsv4_jax.runtime.device import Batch, SequenceInputs
from dsv4_jax.step.plan import nothing_forced

# Each layer's choices and streams. The streams are left out unless a request wants them.
TracedOutputs = tuple[list[Choices], list[np.ndarray]]


def checked_replay(config: ModelConfig, rows: int, replay: Trace) -> Trace:
    """Returns the experts and picks of `replay`, or raises ValueError if they cannot be forced."""
    experts = checked_experts(config, rows, replay.experts)
    return Trace(experts, checked_picks(config, rows, replay.picks))


def blank_trace(config: ModelConfig, rows: int, hidden_states: bool) -> Trace:
    """Returns a trace of `rows` rows, with -1 for every choice and zeros for any streams."""
    experts, picks = (
        {layer: np.full((rows, width), -1, np.int32) for layer, width in widths.items()}
        for widths in choice_widths(config)
    )
    layers = range(len(config.layers)) if hidden_states else ()
    shape = rows, config.streams, config.hidden_size
    return Trace(experts, picks, {layer: np.zeros(shape, np.float32) for layer in layers})


def trace_bytes(config: ModelConfig, rows: int, level: TraceLevel) -> int:
    """Returns the host memory that a trace of `rows` rows takes."""
    one_row = vars(blank_trace(config, 1, level is True)).values()
    return rows * sum(x.nbytes for kind in one_row for x in kind.values()) if level else 0


def pack_forced(config: ModelConfig, batch: Batch) -> list[Choices]:
    """Returns each layer's forced choices, a bucket of rows for each replica and -1 where free."""
    forced = nothing_forced(config, len(batch.chunks) * batch.bucket)
    for inputs, positions, rows in _spans(batch):
        if replay := inputs.replay:
            for layer, experts in replay.experts.items():
                forced[layer].experts[rows] = experts[positions]
            for layer, picks in replay.picks.items():
                forced[layer].picks[rows] = picks[positions]
    return forced


def record(batch: Batch, outputs: TracedOutputs) -> None:
    """Copies a step's choices and streams into its sequences' traces.

    They are stored by position, so a sequence that was preempted only writes the same rows again.
    """
    choices, streams = outputs
    for inputs, positions, rows in _spans(batch):
        if not (trace := inputs.trace):
            continue
        for layer, (experts, picks) in enumerate(choices):
            if experts is not None:
                trace.experts[layer][positions] = experts[rows]
            if picks is not None:
                trace.picks[layer][positions] = picks[rows]
        for layer, hidden in trace.hidden_states.items():
            hidden[positions] = streams[layer][rows]


def _spans(batch: Batch) -> Iterator[tuple[SequenceInputs, slice, slice]]:
    """Yields each chunk's inputs, its positions in its sequence, and its rows in the whole step."""
    for replica, row, chunk, inputs in batch.spans():
        first = replica * batch.bucket + row
        yield inputs, slice(chunk.start, chunk.end), slice(first, first + len(chunk.tokens))
