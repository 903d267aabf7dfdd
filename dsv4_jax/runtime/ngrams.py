"""Builds the n-gram that ends at each row of a step, for the Engram lookup on the host."""

from collections.abc import Callable

import numpy as np

from dsv4_jax.scheduler.sequence import LAST_SAMPLED, NO_TOKEN, Chunk

BEFORE_START = -1

# Waits for the step in flight, and returns its new tokens and its drafts, by replica and slot.
InFlight = Callable[[], tuple[list[list[list[int]]], list[list[list[int]]]]]


def pack_ngrams(
    chunks: list[list[Chunk]], bucket: int, longest: int, in_flight: InFlight
) -> np.ndarray:
    """Returns int32 [replicas * bucket, longest]: each row's token, then those before it.

    Only a step that decodes has to wait for the one in flight.
    """
    ngrams = np.full((len(chunks), bucket, longest), BEFORE_START, np.int32)
    for replica, replica_chunks in enumerate(chunks):
        tokens, rows = list[int](), list[int]()
        for chunk in replica_chunks:
            known = chunk.sequence.tokens[max(0, chunk.start - longest) : chunk.end - chunk.drafts]
            if chunk.tokens[0] == LAST_SAMPLED:
                known += [max(x, 0) for x in in_flight()[0][replica][chunk.slot] if x != NO_TOKEN]
            if chunk.drafts:
                known += in_flight()[1][replica][chunk.slot][: chunk.drafts]
            tokens += [BEFORE_START] * longest + known
            rows += range(len(tokens) - len(chunk.tokens), len(tokens))
        indices = np.array(rows, int)[:, None] - np.arange(longest)
        ngrams[replica, : len(rows)] = np.array(tokens, np.int32)[indices]
    return ngrams.reshape(-1, longest)
