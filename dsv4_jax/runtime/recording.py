"""Packs the forced choices that go into a traced step, and records what comes out."""

from collections.abc import Iterator

import numpy as np

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.replay import checked_experts, checked_picks, choice_widths
from dsv4_jax.model.step import Choices
from dsv4_jax.outputs import Trace, TraceLevel, check_trace_level
from dsv4_jax.scheduler.sequence import Chunk, Recording

# Each layer's choices and streams. The streams are left out unless a request wants them.
TracedOutputs = tuple[list[Choices], list[np.ndarray]]


def start_recording(
    config: ModelConfig, rows: int, level: TraceLevel, replay: Trace | None
) -> Recording | None:
    """Checks `replay` and returns a new recording, or None if ordinary steps will do."""
    check_trace_level(level)
    if not level and replay is None:
        return None
    replayed = replay or Trace()
    forced = Trace(
        checked_experts(config, rows, replayed.experts), checked_picks(config, rows, replayed.picks)
    )
    return Recording(forced, blank_trace(config, rows, level is True) if level else None)


def blank_trace(config: ModelConfig, rows: int, hidden_states: bool) -> Trace:
    """Returns a trace of `rows` rows, with -1 for every choice and zeros for any streams."""
    experts, picks = (
        {layer: np.full((rows, width), -1, np.int32) for layer, width in widths.items()}
        for widths in choice_widths(config)
    )
    streams = {
        index: np.zeros((rows, config.streams, config.hidden_size), np.float32)
        for index in range(len(config.layers) * hidden_states)
    }
    return Trace(experts, picks, streams)


def trace_bytes(config: ModelConfig, rows: int, level: TraceLevel) -> int:
    """Returns the host memory that a trace of `rows` rows takes."""
    one_row = vars(blank_trace(config, 1, level is True)).values()
    return rows * sum(x.nbytes for kind in one_row for x in kind.values()) if level else 0


def recordings_of(chunks: list[list[Chunk]]) -> list[Recording]:
    return [
        chunk.sequence.recording
        for replica_chunks in chunks
        for chunk in replica_chunks
        if chunk.sequence.recording
    ]


def pack_forced(config: ModelConfig, chunks: list[list[Chunk]], bucket: int) -> list[Choices]:
    """Returns each layer's forced choices, `bucket` rows for each replica and -1 where free."""
    step = blank_trace(config, len(chunks) * bucket, hidden_states=False)
    for recording, positions, rows in _spans(chunks, bucket):
        for layer, experts in recording.forced.experts.items():
            step.experts[layer][rows] = experts[positions]
        for layer, picks in recording.forced.picks.items():
            step.picks[layer][rows] = picks[positions]
    layers = range(len(config.layers))
    return [Choices._make([step.experts.get(layer), step.picks.get(layer)]) for layer in layers]


def record(chunks: list[list[Chunk]], bucket: int, outputs: TracedOutputs) -> None:
    """Copies a step's choices and streams into its sequences' traces.

    They are stored by position, so a sequence that was preempted only writes the same rows again.
    """
    choices, streams = outputs
    for recording, positions, rows in _spans(chunks, bucket):
        if not (trace := recording.kept):
            continue
        for layer, (experts, picks) in enumerate(choices):
            if experts is not None:
                trace.experts[layer][positions] = experts[rows]
            if picks is not None:
                trace.picks[layer][positions] = picks[rows]
        for layer, hidden in trace.hidden_states.items():
            hidden[positions] = streams[layer][rows]


def _spans(chunks: list[list[Chunk]], bucket: int) -> Iterator[tuple[Recording, slice, slice]]:
    """Yields each recorded chunk's recording, positions in its sequence and rows in the step."""
    for replica, replica_chunks in enumerate(chunks):
        row = replica * bucket
        for chunk in replica_chunks:
            rows = slice(row, row := row + len(chunk.tokens))
            if chunk.sequence.recording:
                yield chunk.sequence.recording, slice(chunk.start, chunk.end), rows
