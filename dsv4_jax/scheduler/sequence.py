"""Defines a sequence, the scheduler's view of a choice, and the chunks that steps compute of it."""

from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from dsv4_jax.cache.keys import extend_page_hashes

# Stands in a chunk for the newest token, which only the device knows yet. The drafts after that
# token are LAST_SAMPLED - 1, LAST_SAMPLED - 2 and so on.
LAST_SAMPLED = -1
NO_TOKEN = -2  # pads a step's new tokens where none was produced


@dataclass(eq=False)
class Sequence:
    """Holds the tokens, progress, slot and pages of one of a request's `n` choices."""

    tokens: abc.Sequence[int]  # the prompt, which it shares with other choices, and then `output`
    output: list[int]  # the tokens that have come back
    prompt_length: int
    max_length: int  # prompt plus output; the prompt's length if it is only scored
    unscored: range  # positions whose next prompt token still needs its log-probability

    unrecorded: int | None = None  # the first position whose experts or picks are still wanted
    masked: bool = False  # a grammar or a bad word makes each token need a mask
    awaits_mask: bool = False  # its mask was too late for a step, and is still being made
    traced: bool = False  # only traced steps may compute it, and it bypasses the prefix cache
    caller: abc.Hashable = None  # sequences of one caller have one share of the engine
    priority: int = 0
    arrival: int = 0  # its number in the order of arrival

    salt: str | None = None
    adapter: bytes | None = None  # the digest of its LoRA adapter
    page_hashes: list[bytes] = field(default_factory=list)  # of its whole pages, in order
    prompt_hashes: tuple[bytes, ...] = ()  # the first of those, which other sequences share

    replica: int = 0  # the data replica that its slot and pages belong to
    slot: int | None = None
    # These count a draft only once it has come back accepted, so the device may be further on.
    planned: int = 0  # positions that are in the pools, or will be once the planned steps have run
    committed: int = 0  # planned positions whose step has come back without a NaN
    in_flight: int = 0  # tokens that planned steps will sample
    decoding: bool = False  # whether its last chunk sampled, so that a head can draft from there
    first_shard: int = 0  # the context shard of its first page of entries
    entry_pages: list[int] = field(default_factory=list)
    window_pages: dict[int, int] = field(default_factory=dict)  # by page index, oldest first
    anchors: set[int] = field(default_factory=set)  # page counts whose snapshot is prioritised
    skips: list[range] = field(default_factory=list)  # positions that may skip the upper layers

    @property
    def length(self) -> int:
        """Returns the number of tokens, counting those that planned steps will sample."""
        return self.prompt_length + len(self.output) + self.in_flight

    @property
    def first_needed(self) -> int:
        """Returns the first position whose logits or choices are needed."""
        first = self.unscored.start if self.unscored else self.rows - 1
        return first if self.unrecorded is None else min(first, self.unrecorded)

    @property
    def rows(self) -> int:
        """Returns how many positions can be computed so far. The final token never needs a row."""
        return min(self.length, self.max_length - 1)

    def shards_of(self, page_indices: range) -> range:
        """Returns the context shards of these pages of entries, as the allocator counts them."""
        return range(self.first_shard + page_indices.start, self.first_shard + page_indices.stop)

    def hash_pages(self, pages: int) -> None:
        """Extends `page_hashes` to cover at least `pages` pages."""
        self.page_hashes = self.page_hashes or list(self.prompt_hashes)
        extend_page_hashes(self.page_hashes, self.tokens, pages, self.salt, self.adapter)


class NewPage(NamedTuple):
    """Adds a page of entries and a window page to a slot's page tables."""

    page_index: int
    entries: int
    window: int


class Hit(NamedTuple):
    """Lists the cached pages from which a sequence starts."""

    entry_pages: list[int]
    window_pages: dict[int, int]  # by page index
    fetched: int  # how many of the cached tokens are there only thanks to the tiers


class Chunk(NamedTuple):
    """Holds the consecutive tokens of one sequence that a step computes.

    A decode is a chunk of one token, plus any drafts.
    """

    sequence: Sequence
    slot: int
    start: int
    tokens: list[int]  # the last `drafts` of them stand for drafts
    new_pages: list[NewPage]
    admitted: Hit | None  # set in the first chunk after admission, even if nothing was cached
    samples: bool  # whether the last row before any drafts yields a token; each draft may too
    scored: range  # positions that yield the log-probability of the next prompt token
    drafts: int = 0
    floor: int = 0  # rows below this position skip the upper layers, whose windows start here
    held: bool = False  # whether its sampled rows wait for masks, and are sampled after the step

    @property
    def skipped(self) -> int:
        """Returns how many of the chunk's first rows skip the upper layers."""
        return min(max(self.floor - self.start, 0), len(self.tokens))

    @property
    def sampled_rows(self) -> range:
        """Returns the rows, counted within the chunk, from which a token is sampled."""
        return range(len(self.tokens) - (1 + self.drafts) * self.samples, len(self.tokens))

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def before_sampling(self) -> "Chunk":
        """Returns the part of the chunk that comes before its sampled rows."""
        tokens = self.tokens[: self.sampled_rows.start]
        return self._replace(tokens=tokens, samples=False, drafts=0, held=False)

    def for_sampling(self, drafts: int) -> "Chunk":
        """Returns a chunk of only the row that samples first, and of `drafts` rows after it."""
        first = self.sampled_rows.start
        tokens, start = self.tokens[first : first + 1 + drafts], self.start + first
        rows = self._replace(start=start, tokens=tokens, drafts=drafts)
        return rows._replace(new_pages=[], admitted=None, scored=range(0), held=False)
