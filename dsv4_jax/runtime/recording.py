"""The host's side of a traced step: the choices that go in, and the rows that come out."""

from collections.abc import Iterator

import numpy as np

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.replay import checked_experts, checked_picks, choice_widths
from dsv4_jax.model.step import Choices
from dsv4_jax.outputs import Trace, TraceLevel, check_trace_level
from dsv4_jax.scheduler.sequence import Chunk, Recording

TracedOutputs = tuple[
    list[Choices], list[np.ndarray]
]  # by layer; no streams unless someone wants them


def start_recording(
    config: ModelConfig, rows: int, level: TraceLevel, replay: Trace | None
) -> Recording | None:
    """None for a request that an ordinary step can serve."""
    check_trace_level(level)
    if not level and replay is None:
        return None
    given = replay or Trace()
    forced = Trace(
        checked_experts(config, rows, given.experts), checked_picks(config, rows, given.picks)
    )
    return Recording(forced, blank_trace(config, rows, level is True) if level else None)


def blank_trace(config: ModelConfig, rows: int, hidden_states: bool) -> Trace:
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
    """What a trace takes on the host."""
    one_row = vars(blank_trace(config, 1, level is True)).values()
    return rows * sum(x.nbytes for kind in one_row for x in kind.values()) if level else 0


def recordings_of(chunks: list[list[Chunk]]) -> list[Recording]:
    return [chunk.sequence.recording for own in chunks for chunk in own if chunk.sequence.recording]


def pack_forced(config: ModelConfig, chunks: list[list[Chunk]], bucket: int) -> list[Choices]:
    """By layer, with `bucket` rows for each replica."""
    step = blank_trace(config, len(chunks) * bucket, hidden_states=False)
    for recording, positions, rows in _spans(chunks, bucket):
        for layer, experts in recording.forced.experts.items():
            step.experts[layer][rows] = experts[positions]
        for layer, picks in recording.forced.picks.items():
            step.picks[layer][rows] = picks[positions]
    layers = range(len(config.layers))
    return [Choices._make([step.experts.get(layer), step.picks.get(layer)]) for layer in layers]


def record(chunks: list[list[Chunk]], bucket: int, seen: TracedOutputs) -> None:
    """By position, so a sequence that was preempted only writes the same rows again."""
    choices, streams = seen
    for recording, positions, rows in _spans(chunks, bucket):
        if not (kept := recording.kept):
            continue
        for layer, (experts, picks) in enumerate(choices):
            if experts is not None:
                kept.experts[layer][positions] = experts[rows]
            if picks is not None:
                kept.picks[layer][positions] = picks[rows]
        for layer, hidden in kept.hidden_states.items():
            hidden[positions] = streams[layer][rows]


def _spans(chunks: list[list[Chunk]], bucket: int) -> Iterator[tuple[Recording, slice, slice]]:
    """Each recorded chunk's positions in its sequence, and its rows in the step."""
    for replica, own in enumerate(chunks):
        row = replica * bucket
        for chunk in own:
            rows = slice(row, row := row + len(chunk.tokens))
            if chunk.sequence.recording:
                yield chunk.sequence.recording, slice(chunk.start, chunk.end), rows
