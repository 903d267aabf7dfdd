"""One of a request's `n` continuations, and the piece of it that one step computes."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dsv4_jax.outputs import Trace
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.sampling.token_lists import TokenLists
from dsv4_jax.text.prompts import Joined

LAST_SAMPLED = -1  # a token that only the device knows yet; one less for each draft after it
NOTHING = -2  # among a step's new tokens, a place that holds none


class Recording(NamedTuple):
    """Of a sequence that only traced steps may compute. It neither reads nor fills the cache."""

    forced: Trace
    kept: Trace | None  # filled in as steps come back


@dataclass(eq=False)
class Sequence:
    tokens: Joined  # the prompt, which it shares with other choices, and then `output`
    output: list[int]  # the tokens that have come back
    prompt_length: int
    max_length: int  # the prompt's own, if it is only scored
    unscored: range  # positions whose next prompt token still needs its log-probability

    # For the sampler. The scheduler reads none of these.
    params: SamplingParams
    seed: int
    choice: int
    lists: TokenLists | None
    mask: np.ndarray | None = None  # for its next token; None while that is being made

    masked: bool = False  # a grammar or a bad word makes each token need a mask
    caller: Hashable = None  # sequences of one caller have one share of the engine
    priority: int = 0
    arrival: int = 0  # its number in the order of arrival

    recording: Recording | None = None
    salt: str | None = None
    chain: list[bytes] = field(default_factory=list)  # a digest for each whole page
    shared_chain: tuple[bytes, ...] = ()  # the start of it, hashed once as the call was prepared

    replica: int = 0  # whose slots and pages these are
    slot: int | None = None
    # These count no draft before it has come back accepted, so the device may be further on.
    planned: int = 0  # positions that are in the pools, or will be once the planned steps have run
    committed: int = 0  # those of them whose step has come back sound
    in_flight: int = 0  # tokens that planned steps will sample
    has_drafts: bool = False  # its last chunk leaves some on the device
    entry_pages: list[int] = field(default_factory=list)
    window_pages: dict[int, int] = field(default_factory=dict)  # by place, oldest first
    anchors: set[int] = field(default_factory=set)  # page counts at which a snapshot is favoured
    skips: list[range] = field(default_factory=list)  # positions that need not pass the decoder

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.output) + self.in_flight

    @property
    def awaits_mask(self) -> bool:
        """Says whether its next mask, or the token on which that depends, is still to come."""
        return self.masked and (self.in_flight > 0 or self.mask is None)

    @property
    def first_needed(self) -> int:
        """The first position whose logits are wanted."""
        return self.unscored.start if self.unscored else self.rows - 1

    @property
    def rows(self) -> int:
        """The positions that can be computed so far. Nothing follows from the final token."""
        return min(self.length, self.max_length - 1)


class NewPage(NamedTuple):
    """A change to a slot's page tables."""

    place: int
    entries: int
    window: int


class Hit(NamedTuple):
    """The cached pages from which a sequence starts."""

    entry_pages: list[int]
    window_pages: dict[int, int]  # by place
    fetched: int  # the tokens that it owes to the tiers


class Chunk(NamedTuple):
    """Consecutive positions of one sequence. A decode is a chunk of one."""

    sequence: Sequence
    slot: int
    start: int
    tokens: list[int]  # the last `drafts` of them stand for drafts
    new_pages: list[NewPage]
    admitted: Hit | None  # set, if only to an empty hit, as the sequence takes over the slot
    samples: bool  # its last row before any drafts yields a new token, and so may each draft
    scored: range  # positions that yield the log-probability of the next prompt token
    drafts: int = 0
    floor: int = 0  # positions below it only leave their entries, and are in no window

    @property
    def skipped(self) -> int:
        """Its first rows, which skip the decoder."""
        return min(max(self.floor - self.start, 0), len(self.tokens))

    @property
    def sampled_rows(self) -> range:
        return range(len(self.tokens) - (1 + self.drafts) * self.samples, len(self.tokens))

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)
