"""Sizes the pools and the steps, once, from the settings and the memory that is free."""

import bisect
from dataclasses import dataclass
from functools import partial

from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime, pages_for, snapshot_pages
from dsv4_jax.cache.pools import round_bytes, unit_bytes
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.sizes import format_size
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime.fit.scratch import fetch_bytes, working_bytes
from dsv4_jax.scheduler.capacity import Capacity

MOST_BUCKETS = 8
USABLE_SHARE = 0.97  # of free memory; loading leaves holes that no pool fits into
CPU_PAGES, CPU_ENTRY_BYTES = 512, 1 << 30  # by default, entries take no more than either
SNAPSHOT_SHARE = 0.25  # of the memory that running sequences' windows and compressor tails leave
CACHE_PAGES = 1 << 15  # the prefix cache alone never asks for more entries pages than this


@dataclass(frozen=True)
class Defaults:
    """Holds the sizes that a kind of device gets where the settings name none."""

    slots: int
    step_tokens: int
    smallest_bucket: int
    bucket_growth: int  # the least factor from one bucket to the next

    def step_tokens_for(self, layout: Layout) -> int:
        """Returns the default step size, which is lower where replicas share their experts."""
        return max(self.step_tokens // layout.pooled_replicas, self.step_tokens // 8)


ACCELERATOR = Defaults(slots=256, step_tokens=8192, smallest_bucket=8, bucket_growth=2)
# The reference ops pad to 16 rows anyway, and here a bucket takes longer to compile than to run.
CPU = Defaults(slots=32, step_tokens=256, smallest_bucket=16, bucket_growth=4)


def choose_buckets(step_tokens: int, slots: int, defaults: Defaults) -> tuple[int, ...]:
    """Returns the buckets: a geometric series, and then the largest step.

    If there are too many, the small ones are thinned first, since there a step's cost is reading
    the weights and not the rows. The bucket that holds a decode of every slot always stays.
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


def choose_upper_buckets(
    buckets: tuple[int, ...], decodes: int, prompt_end: int
) -> tuple[int, ...]:
    """Chooses up to two reduced row counts for the upper layers of the largest step.

    One holds the decodes that share a step with a long prompt. The other also holds the end of that
    prompt, which is `prompt_end` tokens and up to a page more.
    """
    shorter = buckets[:-1]
    needs = min(decodes, max(shorter, default=0)), decodes + prompt_end + PAGE_TOKENS
    fitting = {next((size for size in shorter if size >= rows), 0) for rows in needs}
    return tuple(sorted(fitting - {0}))


def running_window_pages(model: Model, slots: int, rows: int) -> int:
    """Counts each slot's last snapshot and the two pages after it, and two steps' new rows."""
    return slots * (snapshot_pages(model.config.window) + 2) + 2 * pages_for(rows)


def slot_bytes(model: Model, slots: int, rows: int) -> int:
    """Returns the size of the windows and compressor tails of `slots` running sequences."""
    windows = running_window_pages(model, slots, rows) * unit_bytes(model.pools, Lifetime.WINDOW)
    return windows + slots * unit_bytes(model.pools, Lifetime.SLOT)


def entry_bytes(model: Model, rows: int, rounds: int) -> int:
    """Returns a device's bytes for `rounds` rounds of entries pages, and to fetch from them."""
    return rounds * round_bytes(model.pools, model.layout.context) + fetch_bytes(
        model, rows, rounds
    )


def pool_bytes(model: Model, capacity: Capacity) -> dict[str, int]:
    """Returns the size of each kind of pool on one device."""
    specs = model.pools
    return {
        "entries": capacity.rounds * round_bytes(specs, capacity.shards),
        "windows": capacity.window_pages * unit_bytes(specs, Lifetime.WINDOW),
        "tails": capacity.slots * unit_bytes(specs, Lifetime.SLOT),
    }


def plan_capacity(
    settings: Settings, model: Model, free_bytes: int | None, offloaded: int = 0
) -> Capacity:
    """Chooses the slots, pages and buckets, or raises ValueError if the pools cannot fit.

    `free_bytes` is what the weights have left of each accelerator's share, or None on a CPU.
    """
    config, layout = model.config, model.layout
    defaults = CPU if free_bytes is None else ACCELERATOR
    wanted_len = settings.max_model_len or config.max_positions
    step_tokens = settings.max_num_batched_tokens or defaults.step_tokens_for(layout)
    slots = settings.max_num_seqs or defaults.slots
    buckets = choose_buckets(step_tokens, slots * (1 + config.drafts), defaults)
    caching, rows = settings.caches_prefixes, buckets[-1]

    budget = settings.kv_cache_memory_bytes
    if budget is None and free_bytes is not None:
        budget = int(free_bytes * USABLE_SHARE) - working_bytes(settings, model, rows, slots)
    if settings.num_gpu_blocks_override or budget is None:
        affordable = CPU_ENTRY_BYTES // max(1, unit_bytes(model.pools, Lifetime.ENTRIES))
        cpu_pages = max(min(CPU_PAGES, affordable), pages_for(settings.max_model_len or 1))
        pages = settings.num_gpu_blocks_override or cpu_pages
        snapshots = max(CPU_PAGES, pages // 32)
    else:
        fewest_slots = settings.max_num_seqs or 1
        while slots > fewest_slots and slot_bytes(model, slots, rows) > budget // 2:
            slots //= 2
        needed = partial(entry_bytes, model, rows)
        left = budget - slot_bytes(model, slots, rows)
        wanted_rounds = -(-pages_for(wanted_len) // layout.context)
        # Snapshots get only memory that a request of the full length does not need.
        spare = min(left * SNAPSHOT_SHARE, left - needed(wanted_rounds))
        window_bytes = unit_bytes(model.pools, Lifetime.WINDOW)  # it may keep no windows
        snapshots = int(max(0, spare) // window_bytes * caching) if window_bytes else 0
        for_entries = left - snapshots * window_bytes
        pages = bisect.bisect(range(1, for_entries + 1), for_entries, key=needed) * layout.context
        if pages < 1:
            given = settings.kv_cache_memory_bytes
            cause = "kv_cache_memory_bytes" if given else "a step's scratch"
            raise ValueError(
                f"The pools have {format_size(max(budget, 0))}, because of {cause}. With "
                f"max_num_seqs={slots} they need {format_size(max(1, needed(1)) - left)} more."
            )

    # The longest sequence must fit in the pool alone, so that preemption cannot go on for ever.
    max_model_len = min(wanted_len, held := pages * PAGE_TOKENS)
    if settings.max_model_len and held < wanted_len:
        raise ValueError(
            f"max_model_len is {wanted_len}, but the pool's {pages} pages hold only {held} tokens."
        )
    if not settings.num_gpu_blocks_override:
        # Sequences that share a prefix start on one shard, so that one may fill first.
        useful = slots * -(-pages_for(max_model_len) // layout.context) * layout.context
        pages = min(pages, max(useful, CACHE_PAGES * caching * layout.context))
    prompt_end = config.upper_reach + snapshot_pages(config.window) * PAGE_TOKENS
    upper_buckets: tuple[int, ...] = ()
    if config.first_upper_layer is not None:
        upper_buckets = choose_upper_buckets(buckets, slots * (1 + config.drafts), prompt_end)
    return Capacity(
        max_model_len=max_model_len,
        limited_by_memory=max_model_len < wanted_len,
        slots=slots,
        entry_pages=pages,
        window_pages=running_window_pages(model, slots, rows) + min(snapshots, pages) * caching,
        step_tokens=step_tokens,
        buckets=buckets,
        caches_prefixes=caching,
        replicas=layout.data,
        shards=layout.context,
        drafts=config.drafts,
        adaptive_drafts=bool(settings.speculation and settings.speculation.adaptive),
        lookahead=config.draft.lookahead if config.draft else 0,
        traces=settings.enable_traces,
        returned=(model.returned.experts, model.returned.picks),
        upper_buckets=() if layout.ffn else upper_buckets,
        snapshot_tokens=prompt_end if upper_buckets else 0,
        offloaded=offloaded,
        short_shared_steps=defaults is CPU,
        adapters=model.adapter_room.slots if model.adapter_room else 0,
    )
