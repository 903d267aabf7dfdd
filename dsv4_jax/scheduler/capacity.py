"""Describes the slots, pages and step sizes that an engine was built with."""

from dataclasses import dataclass

from dsv4_jax.cache.pages import pages_for

TRACED_ROWS = 256  # limits a traced step, because it returns every layer's streams
HELD_ROWS = 16, 64  # the sizes of the tiles in which rows that waited for their masks are sampled


@dataclass(frozen=True)
class Capacity:
    """Holds the sizes that the scheduler works within. Slots, pages and rows are per replica."""

    max_model_len: int
    limited_by_memory: bool  # whether the pool, not the model or the user, set `max_model_len`
    slots: int  # sequences that run at once
    entry_pages: int  # page n lies on context shard n mod `shards`
    window_pages: int
    step_tokens: int  # the most rows in a step
    buckets: tuple[int, ...]  # the row counts that steps are padded to
    caches_prefixes: bool = True
    replicas: int = 1  # data replicas
    shards: int = 1  # context shards
    drafts: int = 0  # the most draft tokens that a sequence verifies in a step
    adaptive_drafts: bool = False  # whether steps verify fewer, where fewer are faster
    lookahead: int = 0  # how many positions past a sequence's length the draft head writes
    traces: bool = False  # whether requests may record or replay a trace
    returned: tuple[bool, bool] = False, False  # whether steps return their experts, and picks
    # The largest bucket has extra programs, in which the upper layers compute only this many rows.
    upper_buckets: tuple[int, ...] = ()
    # How many tokens before a page boundary must pass the upper layers to leave a snapshot there.
    snapshot_tokens: int = 0  # 0 if the upper layers are never skipped
    offloaded: int = 0  # how many of a device's routed experts per backbone layer are on its host
    # Whether to shorten steps that callers share. On a CPU, a step's time grows with its rows.
    short_shared_steps: bool = False
    adapters: int = 0  # how many LoRA adapters a step can hold, over all replicas

    def upper_row_counts(self, bucket: int) -> tuple[int | None, ...]:
        """Returns the upper layers' rows in each program of `bucket`, rising. None is all rows."""
        return (*self.upper_buckets, None) if bucket == self.buckets[-1] else (None,)

    @property
    def traced_bucket(self) -> int:
        """Returns the one bucket for which the traced step is compiled."""
        return max((size for size in self.buckets if size <= TRACED_ROWS), default=self.buckets[0])

    @property
    def draft_buckets(self) -> list[int]:
        """Returns the numbers of sequences for which the draft head's program is compiled."""
        return sorted({min(size, self.slots) for size in self.buckets}) if self.drafts else []

    def draft_bucket_for(self, sequences: int) -> int:
        return next(size for size in self.draft_buckets if size >= sequences)

    @property
    def held_buckets(self) -> tuple[int, ...]:
        """Returns the sizes of `HELD_ROWS` that are compiled. Few slots need only the smaller."""
        return HELD_ROWS if self.slots >= HELD_ROWS[-1] else HELD_ROWS[:1]

    @property
    def rounds(self) -> int:
        """Returns how many entries pages each context shard has room for."""
        return -(-self.entry_pages // self.shards)

    @property
    def table_width(self) -> int:
        """Returns the length of a page table, rounded up to a multiple of the context shards."""
        return -(-pages_for(self.max_model_len) // self.shards) * self.shards
