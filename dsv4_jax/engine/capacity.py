"""Sizes the pools and the steps, once, from the settings and the memory that is free."""

from dataclasses import dataclass

import jax.numpy as jnp
from absl import logging

from dsv4_jax.cache.keys import snapshot_pages
from dsv4_jax.cache.pools import PAGE_TOKENS, Lifetime, unit_bytes
from dsv4_jax.config.settings import Settings
from dsv4_jax.engine.copies import STAGED_TILES, TILE_PAGES
from dsv4_jax.engine.pages import pages_for
from dsv4_jax.model.layers import Model
from dsv4_jax.model.selection import INDEX_SCORE_BYTES
from pallas_kernels.ops import Ops

MOST_BUCKETS = 8
SCORE_ROWS = 64  # in one tile of the scoring program
TRACED_ROWS = 256  # in a traced step, which returns every layer's streams
SAMPLER_BYTES = 48  # for each token id of a row: its rules, and the sampler's working copies
RULE_BYTES = 11  # of those, the rules
TPU_CODE_BYTES = 256 << 20  # of all the programs
USABLE_SHARE = 0.97  # of free memory; loading leaves holes that no pool fits into
CPU_PAGES = 512
SNAPSHOT_SHARE = 0.25  # of the memory that running sequences' windows and tails leave
CACHE_PAGES = 1 << 15  # the prefix cache alone never asks for more entries than these


@dataclass(frozen=True)
class Defaults:
    slots: int
    step_tokens: int
    smallest_bucket: int
    bucket_growth: int  # the least factor from one bucket to the next


ACCELERATOR = Defaults(slots=256, step_tokens=8192, smallest_bucket=8, bucket_growth=2)
# The reference ops pad to 16 rows anyway, and here a bucket takes longer to compile than to run.
CPU = Defaults(slots=32, step_tokens=256, smallest_bucket=16, bucket_growth=4)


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
    decoder_buckets: tuple[int, ...] = ()
    tail: int = 0  # the tokens up to a page's end that pass the decoder, for a snapshot there
    offloaded: int = 0  # of a device's routed experts in each backbone layer, those on its host

    def decoders(self, bucket: int) -> tuple[int | None, ...]:
        """The rows of the decoder in each of a bucket's programs, rising. None is all of them."""
        return (*self.decoder_buckets, None) if bucket == self.buckets[-1] else (None,)

    @property
    def traced_bucket(self) -> int:
        """The one bucket for which the traced step is compiled."""
        return max((size for size in self.buckets if size <= TRACED_ROWS), default=self.buckets[0])

    @property
    def table_width(self) -> int:
        return -(-pages_for(self.max_model_len) // self.shards) * self.shards


def choose_buckets(step_tokens: int, slots: int, defaults: Defaults) -> tuple[int, ...]:
    """Powers of two, then the largest step.

    Too many are thinned from below, where a step's cost is the weights and not the rows. The one
    that holds a decode of every slot stays.
    """
    smallest = defaults.smallest_bucket
    ladder = [smallest]
    while ladder[-1] < step_tokens:
        ladder.append(ladder[-1] * defaults.bucket_growth)
    ladder[-1] = -(-step_tokens // smallest) * smallest
    while len(ladder) > MOST_BUCKETS:
        spare = [i for i in range(1, len(ladder) - 1) if not ladder[i - 1] < slots <= ladder[i]]
        del ladder[min(spare, key=lambda i: ladder[i + 1] / ladder[i - 1])]
    return tuple(ladder)


def choose_decoder_buckets(buckets: tuple[int, ...], decodes: int, tail: int) -> tuple[int, ...]:
    """One for the decodes that ride beside a long prompt, and one for that prompt's end too."""
    shorter = buckets[:-1]
    needs = min(decodes, max(shorter, default=0)), decodes + tail + PAGE_TOKENS
    fitting = {next((size for size in shorter if size >= rows), 0) for rows in needs}
    return tuple(sorted(fitting - {0}))


def ffn_row_bytes(model: Model) -> int:
    """An estimate of the FFNs' scratch, for each of a device's own rows."""
    config, layout = model.config, model.layout
    experts = 4 * max(
        [ffn.chosen * (config.hidden_size + 2 * ffn.width) for ffn in config.mixtures.values()]
        + [3 * ffn.width for ffn in config.mlps.values()]
    )
    if layout.expert_axes:  # any device may get every row, and sends a part back for each
        experts = layout.pooled_replicas * (experts + 3 * config.hidden_size * 4)
    return experts


def scratch_bytes(model: Model, rows: int, slots: int) -> int:
    """An estimate of what a step of `rows` needs beside weights and pools, at any context."""
    config, layout = model.config, model.layout
    copies = 4 if layout.context == 1 else 6  # partial results travel
    queries = copies * config.heads * config.head_dim * jnp.dtype(model.dtype).itemsize
    queries //= layout.tensor
    streams = 3 * config.streams * config.hidden_size * 4
    # Where the FFNs have devices of their own, only a draft head's are here.
    experts = ffn_row_bytes(model) if config.draft or not layout.ffn else 0
    sampled = max(slots, min(rows, slots * (1 + config.drafts)))
    sampler = (sampled + SCORE_ROWS) * config.vocab_size * SAMPLER_BYTES
    if config.draft:
        rows = max(rows, min(rows, slots) * config.draft.lookahead)
    if model.tpu_formats:  # its compiler lets the parts of a step share their room
        largest = max(INDEX_SCORE_BYTES + rows * queries, rows * experts, sampler)
        return largest + rows * streams + slots * config.vocab_size * RULE_BYTES + TPU_CODE_BYTES
    # The reference linear expands its matrix to float32, and the head is the largest.
    expanded = 4 * config.vocab_size * config.hidden_size if model.ops.linear is Ops.linear else 0
    return INDEX_SCORE_BYTES + rows * (queries + streams + experts) + sampler + expanded


def traced_step_bytes(model: Model) -> int:
    """Every layer's streams, of two steps in flight and once more as a loop stacks them."""
    config, rows = model.config, TRACED_ROWS * model.layout.data
    width = len(config.layers) * config.streams * config.hidden_size
    return 3 * rows * width * jnp.dtype(model.dtype).itemsize


def plan_capacity(settings: Settings, model: Model, free_bytes: int | None) -> Capacity:
    """`free_bytes` is what the weights have left of each accelerator's share, or None on a CPU."""
    config, specs = model.config, model.pools
    layout = model.layout
    defaults = CPU if free_bytes is None else ACCELERATOR
    wanted_len = settings.max_model_len or config.max_positions
    step_tokens = settings.max_num_batched_tokens or max(
        defaults.step_tokens // layout.pooled_replicas, defaults.step_tokens // 8
    )
    slots = settings.max_num_seqs or defaults.slots
    buckets = choose_buckets(step_tokens, slots * (1 + config.drafts), defaults)
    caching = settings.caches_prefixes

    def window_pages(slots: int) -> int:
        """Each slot's last snapshot and the two pages after it, and two steps' new rows."""
        return slots * (snapshot_pages(config.window) + 2) + 2 * pages_for(buckets[-1])

    def slot_bytes(slots: int) -> int:
        windows = window_pages(slots) * unit_bytes(specs, Lifetime.WINDOW)
        return windows + slots * unit_bytes(specs, Lifetime.SLOT)

    budget = settings.kv_cache_memory_bytes
    if budget is None and free_bytes is not None:
        budget = int(free_bytes * USABLE_SHARE) - scratch_bytes(model, buckets[-1], slots)
        budget -= traced_step_bytes(model) * settings.enable_traces
        if settings.kv_tiers:
            budget -= STAGED_TILES * max(n * unit_bytes(specs, of) for of, n in TILE_PAGES.items())
    if settings.num_gpu_blocks_override or budget is None:
        pages = settings.num_gpu_blocks_override or max(
            CPU_PAGES, pages_for(settings.max_model_len or 0)
        )
        snapshots = max(CPU_PAGES, pages // 32)
    else:
        while settings.max_num_seqs is None and slots > 1 and slot_bytes(slots) > budget // 2:
            slots //= 2
        page_bytes = max(1, unit_bytes(specs, Lifetime.ENTRIES))  # a model may keep no entries
        left, wanted_units = budget - slot_bytes(slots), -(-pages_for(wanted_len) // layout.context)
        # Snapshots never cost a request its length.
        spare = min(left * SNAPSHOT_SHARE, left - wanted_units * page_bytes)
        window_bytes = unit_bytes(specs, Lifetime.WINDOW)  # a model may keep no windows
        snapshots = int(max(0, spare) // window_bytes * caching) if window_bytes else 0
        pages = (left - snapshots * window_bytes) // page_bytes
        pages *= layout.context
        if pages < 1:
            raise ValueError(
                f"The pools have {max(budget, 0):,} bytes, but need at least "
                f"{slot_bytes(slots) + page_bytes:,} with max_num_seqs={slots}. Lower max_num_seqs "
                "or max_num_batched_tokens, or raise gpu_memory_utilization or "
                "kv_cache_memory_bytes."
            )

    max_model_len = _fit_length(settings, wanted_len, pages)
    if not settings.num_gpu_blocks_override:
        # Every sequence starts on the first shard, so that one fills first.
        useful = slots * -(-pages_for(max_model_len) // layout.context) * layout.context
        pages = min(pages, max(useful, CACHE_PAGES * caching * layout.context))
    tail = config.decoder_reach + snapshot_pages(config.window) * PAGE_TOKENS
    decodes = slots * (1 + config.drafts)
    short = () if config.decoder is None else choose_decoder_buckets(buckets, decodes, tail)
    return Capacity(
        max_model_len=max_model_len,
        limited_by_memory=max_model_len < wanted_len,
        slots=slots,
        entry_pages=pages,
        window_pages=window_pages(slots) + min(snapshots, pages) * caching,
        step_tokens=step_tokens,
        buckets=buckets,
        caches_prefixes=caching,
        replicas=layout.data,
        shards=layout.context,
        drafts=config.drafts,
        lookahead=config.draft.lookahead if config.draft else 0,
        traces=settings.enable_traces,
        decoder_buckets=short,
        tail=tail if short else 0,
    )


def _fit_length(settings: Settings, wanted: int, pages: int) -> int:
    """The longest sequence always fits alone, so preemption cannot go on for ever."""
    held = pages * PAGE_TOKENS
    if wanted <= held:
        return wanted
    if settings.max_model_len:
        raise ValueError(
            f"max_model_len is {wanted}, but the pool's {pages} pages hold only {held} tokens. "
            "Lower it, or give the pool more memory."
        )
    logging.info("max_model_len is lowered from %d to the %d that the pool holds.", wanted, held)
    return held
