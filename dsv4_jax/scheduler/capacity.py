"""Describes the slots, pages and step sizes that an engine was built with."""

from dataclasses import dataclass

from dsv4_jax.cache.pages import pages_for

TRACED_ROWS = 256  # in a traced step, which returns every layer's streams


@dataclass(frozen=True)
class Capacity:
    """Of each data replica."""

    max_model_len: int
    limited_by_memory: bool  # the model, and the user, would have allowed more
    slots: int  # sequences that run at once
    entry_pages: int  # page n lies on context shard n mod `shards`
    window_pages: int
    step_tokens: int
    buckets: tuple[int, ...]  # the row counts that steps are padded to
    caches_prefixes: bool = True
    replicas: int = 1
    shards: int = 1
    drafts: int = 0  # the most that a sequence verifies in a step
    lookahead: int = 0  # positions past its length at which drafting writes
    traces: bool = False
    # The largest bucket has further programs, whose decoders have only these rows.
    upper_buckets: tuple[int, ...] = ()
    tail: int = 0  # the tokens up to a page's end that pass the decoder, for a snapshot there
    offloaded: int = 0  # of a device's routed experts in each backbone layer, those on its host
    # A step takes as long as its rows, as on a CPU, so it is kept short while callers share it.
    short_shared_steps: bool = False

    def upper_row_counts(self, bucket: int) -> tuple[int | None, ...]:
        """The rows of the decoder in each of a bucket's programs, rising. None is all of them."""
        return (*self.upper_buckets, None) if bucket == self.buckets[-1] else (None,)

    @property
    def traced_bucket(self) -> int:
        """The one bucket for which the traced step is compiled."""
        return max((size for size in self.buckets if size <= TRACED_ROWS), default=self.buckets[0])

    @property
    def table_width(self) -> int:
        return -(-pages_for(self.max_model_len) // self.shards) * self.shards
