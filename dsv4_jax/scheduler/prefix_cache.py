"""Finds the cached pages that a sequence can start from, and caches the pages that it computes.

Resuming at a page boundary takes the entries of every page before it, and a snapshot: the window
pages just before it. Every whole window page serves as a snapshot until its memory is needed. A
sequence's anchors are the boundaries at which a later request is likely to start. Their snapshots
are prioritised: they are evicted last, and only they are saved to the tiers.

A long prompt may skip the upper layers between its anchors, and leaves no snapshot where it does.
"""

from collections.abc import Iterable, Set
from concurrent.futures import Future
from itertools import pairwise

from dsv4_jax.cache.keys import Match, PageKey, longest_match
from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime, snapshot_pages
from dsv4_jax.scheduler.allocator import Allocator
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.sequence import Hit, Sequence
from dsv4_jax.tiers import Fetched, Tiers


class PrefixCache:
    """Manages one replica's cached pages.

    A sequence calls `match` until it can start, `attach` as it is admitted, `publish` as it
    completes pages, and `detach` as it ends or is preempted.
    """

    def __init__(
        self, entries: Allocator, windows: Allocator, window: int, tiers: Tiers, capacity: Capacity
    ) -> None:
        self._pools = {Lifetime.ENTRIES: entries, Lifetime.WINDOW: windows}
        self._window, self._tiers, self._enabled = window, tiers, capacity.caches_prefixes
        self._snapshot_tokens, self._min_skip = capacity.snapshot_tokens, capacity.step_tokens
        self._producers: dict[bytes, Sequence] = {}  # who is computing each prompt page, by hash
        self._awaited: dict[Sequence, bytes] = {}  # the hash of the page that each waits for
        self._fetches: dict[Sequence, Future[Fetched]] = {}

    def match(self, sequence: Sequence) -> Match | None:
        """Returns the prefix that `sequence` can start from, or None if it should wait for more.

        It waits for a running sequence that is computing a longer shared prefix, or for a fetch
        from the tiers, which this method starts.
        """
        fetch = self._fetches.get(sequence)
        if self._awaited.get(sequence) in self._producers or (fetch and not fetch.done()):
            return None
        hashes, fetched = self._reusable(sequence), self._fetched(sequence)
        held = self._on_device(hashes, sequence.first_shard)
        match = self._match(hashes, held | fetched.values.keys())
        for pages in range(len(hashes), match.pages, -1):
            producer = self._producers.get(hashes[pages - 1])
            if producer and self._has_snapshot(producer, pages):
                producer.anchors.add(pages)
                self._awaited[sequence] = hashes[pages - 1]
                return None
        if fetch and match.pages < fetched.pages:  # the device has evicted pages since the fetch
            self._fetches[sequence] = self._tiers.fetch(hashes, held=set())
        elif self._tiers and not fetch and match.pages < len(hashes):
            self._fetches[sequence] = self._tiers.fetch(hashes, held)
        else:
            return match._replace(entry_pages=max(match.entry_pages, fetched.entry_pages))
        return None

    def cached_pages(self, sequence: Sequence) -> int:
        """Returns how many pages of `sequence` the device has cached, without asking the tiers."""
        hashes = self._reusable(sequence)
        return self._match(hashes, self._on_device(hashes, self.first_shard(sequence) or 0)).pages

    def first_shard(self, sequence: Sequence) -> int | None:
        """Returns the first shard of the cached or running sequences that start like `sequence`.

        Starting there too, it can share their pages, and later sequences can share both.
        """
        if not self._uses_cache(sequence) or sequence.rows < PAGE_TOKENS:
            return None
        sequence.hash_pages(1)
        digest = sequence.page_hashes[0]
        if (page := self._pools[Lifetime.ENTRIES].cached.get(digest)) is not None:
            return page  # the allocator takes a page's number for its shard
        return producer.first_shard if (producer := self._producers.get(digest)) else None

    def unheld_shards(self, sequence: Sequence, match: Match) -> list[int]:
        """Returns the context shards of the matched entries that would each use up a free page.

        A page that another sequence holds is shared at no cost.
        """
        pool = self._pools[Lifetime.ENTRIES]
        return [
            shard
            for shard, (_, digest) in enumerate(match.keys[: match.pages], sequence.first_shard)
            if not (pool.has_cached(digest, shard) and pool.cached[digest] in pool.ref_counts)
        ]

    def attach(self, sequence: Sequence, match: Match, waiting: Iterable[Sequence]) -> Hit:
        """Gives `sequence` the pages of `match`, loading fetched ones, and sets its anchors."""
        hashes = sequence.page_hashes[: match.pages]
        held = self._on_device(hashes, sequence.first_shard)
        on_device = self._match(hashes, held)
        # Share the cached pages first, or allocating the others could evict one of them.
        cached = (key for key in match.keys if key in held)
        pages = {key: self._pools[key.lifetime].share(key.digest) for key in cached}
        snapshot = self.snapshot_page_indices(match.pages)
        loaded = {
            key: self._pools[key.lifetime].allocate(shard)
            for shard, key in enumerate(match.keys, sequence.first_shard)
            if key not in pages
        }
        self._tiers.load(sequence.replica, loaded, self._fetched(sequence))
        for key, page in loaded.items():
            pool = self._pools[key.lifetime]
            (pool.prioritize if key.lifetime is Lifetime.WINDOW else pool.cache)(page, key.digest)
        pages |= loaded
        matched = [pages[key] for key in match.keys]
        sequence.entry_pages = matched[: match.pages]
        sequence.window_pages = dict(zip(snapshot, matched[match.pages :], strict=True))
        sequence.planned = sequence.committed = match.pages * PAGE_TOKENS
        self._prioritize_snapshot(sequence, match.pages)

        # The anchors are where the prompt diverges from the cached entries, where its scoring
        # starts, and where a repeat of it would resume.
        repeat_hit = (sequence.rows - 1) // PAGE_TOKENS
        sequence.anchors = {match.entry_pages, len(self._reusable(sequence)), repeat_hit}
        self._plan_skips(sequence, match.pages, waiting)
        for digest in sequence.page_hashes[match.pages :]:
            self._producers.setdefault(digest, sequence)
        self.stop_waiting(sequence)
        fetched_tokens = (match.pages - on_device.pages) * PAGE_TOKENS
        return Hit(list(sequence.entry_pages), dict(sequence.window_pages), fetched_tokens)

    def publish(self, sequence: Sequence, page_indices: range) -> None:
        """Caches pages under their hashes, once the step that completed them has come back."""
        if not self._uses_cache(sequence):
            return
        sequence.hash_pages(page_indices.stop)
        new = {}
        for index in page_indices:
            digest, page = sequence.page_hashes[index], sequence.entry_pages[index]
            self._producers.pop(digest, None)
            if self._window and self._has_snapshot(sequence, index + snapshot_pages(self._window)):
                self._pools[Lifetime.WINDOW].cache(sequence.window_pages[index], digest)
            if self._pools[Lifetime.ENTRIES].cache(page, digest):
                new[PageKey(Lifetime.ENTRIES, digest)] = page
        self._tiers.save(sequence.replica, new)
        for index in page_indices:
            if index + 1 in sequence.anchors:
                self._prioritize_snapshot(sequence, index + 1)

    def detach(self, sequence: Sequence) -> None:
        """Readies the pages of `sequence` for reuse. Call it before they are released."""
        pages = sequence.committed // PAGE_TOKENS
        # A conversation's next turn resumes here, and so does this sequence if it was preempted.
        self._prioritize_snapshot(sequence, pages)
        # Duplicate pages may have taken over these hashes. Take them back, so that the whole
        # prefix ages together.
        for digest, page in zip(sequence.page_hashes[:pages], sequence.entry_pages, strict=False):
            self._pools[Lifetime.ENTRIES].cache(page, digest)
        for digest in sequence.page_hashes[pages:]:
            if self._producers.get(digest) is sequence:
                del self._producers[digest]

    def locate(self, keys: Iterable[PageKey]) -> dict[PageKey, int]:
        """Returns the page that is cached under each of `keys`, where there is one."""
        pages = ((key, self._pools[key.lifetime].cached.get(key.digest)) for key in keys)
        return {key: page for key, page in pages if page is not None}

    def stop_waiting(self, sequence: Sequence) -> None:
        """Forgets the prefix that `sequence` was waiting for, and cancels its fetch."""
        self._awaited.pop(sequence, None)
        if fetch := self._fetches.pop(sequence, None):
            fetch.cancel()

    def fetching(self) -> list[Future[Fetched]]:
        return [fetch for fetch in self._fetches.values() if not fetch.done()]

    def snapshot_page_indices(self, pages: int) -> range:
        """Returns the page indices of the snapshot needed to resume after `pages` pages."""
        return range(max(0, pages - snapshot_pages(self._window)), pages)

    def _plan_skips(self, sequence: Sequence, cached: int, waiting: Iterable[Sequence]) -> None:
        """Chooses the stretches of the prompt that skip the upper layers.

        Each runs from one anchor to `snapshot_tokens` before the next, so that every anchor
        still gets its snapshot. A prefix shared with a waiting sequence becomes an anchor too. A
        stretch shorter than a step is not skipped: it would save too little for the lost snapshots.
        """
        if not self._snapshot_tokens or sequence.traced:
            return
        needed = sequence.first_needed // PAGE_TOKENS
        if (needed - cached) * PAGE_TOKENS - self._snapshot_tokens < self._min_skip:
            return
        digests = set(sequence.page_hashes)  # each covers all earlier pages, so only prefixes match
        sequence.anchors |= {len(digests.intersection(self._reusable(other))) for other in waiting}
        between = sorted(anchor for anchor in sequence.anchors if cached < anchor < needed)
        ends = (pages * PAGE_TOKENS for pages in (cached, *between, needed))
        gaps = (range(start, end - self._snapshot_tokens) for start, end in pairwise(ends))
        sequence.skips = [gap for gap in gaps if len(gap) >= self._min_skip]

    def _has_snapshot(self, sequence: Sequence, pages: int) -> bool:
        """Returns whether the skips of `sequence` leave a snapshot after `pages` pages."""
        end = pages * PAGE_TOKENS
        return not any(gap.start < end < gap.stop + self._snapshot_tokens for gap in sequence.skips)

    def _prioritize_snapshot(self, sequence: Sequence, pages: int) -> None:
        """Marks the snapshot after `pages` pages to be evicted last, and saves it to the tiers."""
        if not self._uses_cache(sequence) or not self._has_snapshot(sequence, pages):
            return
        new = {}
        for index in self.snapshot_page_indices(pages):
            digest, page = sequence.page_hashes[index], sequence.window_pages[index]
            if self._pools[Lifetime.WINDOW].prioritize(page, digest):
                new[PageKey(Lifetime.WINDOW, digest)] = page
        if new or not self._window:
            self._tiers.save(sequence.replica, new)
            self._tiers.refresh(sequence.page_hashes[:pages])

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        """Returns the hashes of the whole pages before the first row whose logits are needed."""
        if not self._uses_cache(sequence):
            return []
        sequence.hash_pages(sequence.rows // PAGE_TOKENS)
        return sequence.page_hashes[: sequence.first_needed // PAGE_TOKENS]

    def _uses_cache(self, sequence: Sequence) -> bool:
        """Returns whether `sequence` may read and fill the cache.

        A trace needs every row computed, and a replay's pages are not what its tokens would give.
        """
        return self._enabled and not sequence.traced

    def _match(self, hashes: list[bytes], available: Set[PageKey]) -> Match:
        return longest_match(hashes, self._window, available.__contains__)

    def _on_device(self, hashes: list[bytes], first_shard: int) -> set[PageKey]:
        """Returns the cached pages of a prefix that a sequence with this first shard can share."""
        entries, windows = self._pools[Lifetime.ENTRIES], self._pools[Lifetime.WINDOW]
        placed = (x for shard, x in enumerate(hashes, first_shard) if entries.has_cached(x, shard))
        keys = {PageKey(Lifetime.ENTRIES, digest) for digest in placed}
        return keys | {PageKey(Lifetime.WINDOW, x) for x in hashes if x in windows.cached}

    def _fetched(self, sequence: Sequence) -> Fetched:
        fetch = self._fetches.get(sequence)
        return fetch.result() if fetch else Fetched(0, 0, {})
