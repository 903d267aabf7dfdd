"""The prefix cache: which pages a sequence starts from, and which it leaves to later ones.

Any window page that is whole is a snapshot until its memory is needed. Those at a sequence's
anchors, where a later request is likely to start, go last, and only they go to the tiers. A long
prompt may skip the decoder between its anchors, and leaves no snapshot where it does.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from itertools import pairwise

from dsv4_jax.cache.keys import Match, PageKey, extend_chain, longest_match
from dsv4_jax.cache.pages import PAGE_TOKENS, PAGED, Lifetime, snapshot_pages
from dsv4_jax.scheduler.allocator import Allocator
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.sequence import Hit, Sequence
from dsv4_jax.tiers import Fetched, Tiers


class PrefixCache:
    def __init__(
        self, entries: Allocator, windows: Allocator, window: int, tiers: Tiers, capacity: Capacity
    ) -> None:
        self._pools = {Lifetime.ENTRIES: entries, Lifetime.WINDOW: windows}
        self._window, self._tiers, self._enabled = window, tiers, capacity.caches_prefixes
        self._tail, self._least_skipped = capacity.tail, capacity.step_tokens
        self._makers: dict[bytes, Sequence] = {}  # of the prompt pages that are being computed
        self._awaited: dict[Sequence, bytes] = {}
        self._fetches: dict[Sequence, Future[Fetched]] = {}

    def match(self, sequence: Sequence) -> Match | None:
        """Where `sequence` can start now, or None if it will start further on by waiting."""
        fetch = self._fetches.get(sequence)
        if self._awaited.get(sequence) in self._makers or (fetch and not fetch.done()):
            return None
        chain, fetched = self._reusable(sequence), self._fetched(sequence)
        match = longest_match(chain, self._window, lambda k: self._has(k) or k in fetched.values)
        for pages in range(len(chain), match.pages, -1):
            if (maker := self._makers.get(chain[pages - 1])) and self._has_snapshot(maker, pages):
                maker.anchors.add(pages)
                self._awaited[sequence] = chain[pages - 1]
                return None
        if fetch and match.pages < fetched.pages:  # the device has since lost its part
            self._fetches[sequence] = self._tiers.fetch(chain, held=set())
        elif self._tiers and not fetch and match.pages < len(chain):
            keys = (PageKey(lifetime, digest) for lifetime in PAGED for digest in chain)
            self._fetches[sequence] = self._tiers.fetch(chain, held=set(filter(self._has, keys)))
        else:
            return match._replace(seen=max(match.seen, fetched.seen))
        return None

    def cached_pages(self, sequence: Sequence) -> int:
        """How far on `sequence` could start from the device alone."""
        return longest_match(self._reusable(sequence), self._window, self._has).pages

    def idle_places(self, match: Match) -> list[int]:
        """Those of its entries that cost a free page. Sharing one that others hold does not."""
        pool, cached = self._pools[Lifetime.ENTRIES], enumerate(match.keys[: match.pages])
        return [place for place, key in cached if pool.named.get(key.digest) not in pool.holders]

    def attach(self, sequence: Sequence, match: Match, waiting: Iterable[Sequence]) -> Hit:
        """Gives `sequence` the pages of `match`, loading those that were fetched."""
        on_device = longest_match(sequence.chain[: match.pages], self._window, self._has)
        # Shared first, or taking a page could evict one of them.
        pages = {k: self._pools[k.lifetime].share(k.digest) for k in match.keys if self._has(k)}
        places = [*range(match.pages), *self.snapshot_places(match.pages)]
        loaded = {
            key: self._pools[key.lifetime].take(place)
            for key, place in zip(match.keys, places, strict=True)
            if key not in pages
        }
        self._tiers.load(sequence.replica, loaded, self._fetched(sequence))
        for key, page in loaded.items():
            pool = self._pools[key.lifetime]
            (pool.prioritize if key.lifetime is Lifetime.WINDOW else pool.name)(page, key.digest)
        numbers = [pages[key] if key in pages else loaded[key] for key in match.keys]
        sequence.entry_pages = numbers[: match.pages]
        sequence.window_pages = dict(
            zip(self.snapshot_places(match.pages), numbers[match.pages :], strict=True)
        )
        sequence.planned = sequence.committed = match.pages * PAGE_TOKENS
        self._prioritize(sequence, match.pages)

        # Where it parts from what was seen, where its scoring starts, and where a repeat would.
        last = (sequence.rows - 1) // PAGE_TOKENS
        sequence.anchors = {match.seen, len(self._reusable(sequence)), last}
        self._plan_skips(sequence, match.pages, waiting)
        for digest in sequence.chain[match.pages :]:
            self._makers.setdefault(digest, sequence)
        self.stop_waiting(sequence)
        fetched = (match.pages - on_device.pages) * PAGE_TOKENS
        return Hit(list(sequence.entry_pages), dict(sequence.window_pages), fetched)

    def publish(self, sequence: Sequence, places: range) -> None:
        """Makes pages findable, once the step that completed them has come back."""
        if not self._serves(sequence):
            return
        extend_chain(sequence.chain, sequence.tokens, places.stop, sequence.salt)
        new = {}
        for place in places:
            digest, page = sequence.chain[place], sequence.entry_pages[place]
            self._makers.pop(digest, None)
            if self._window and self._has_snapshot(sequence, place + snapshot_pages(self._window)):
                self._pools[Lifetime.WINDOW].name(sequence.window_pages[place], digest)
            if self._pools[Lifetime.ENTRIES].name(page, digest):
                new[PageKey(Lifetime.ENTRIES, digest)] = page
        self._tiers.save(sequence.replica, new)
        for place in places:
            if place + 1 in sequence.anchors:
                self._prioritize(sequence, place + 1)

    def detach(self, sequence: Sequence) -> None:
        """Before `sequence` gives back its pages."""
        pages = sequence.committed // PAGE_TOKENS
        self._prioritize(sequence, pages)  # for a conversation's next turn, or its own resumption
        # A twin may have taken these names. The whole chain must age together.
        for digest, page in zip(sequence.chain[:pages], sequence.entry_pages, strict=False):
            self._pools[Lifetime.ENTRIES].name(page, digest)
        for digest in sequence.chain[pages:]:
            if self._makers.get(digest) is sequence:
                del self._makers[digest]

    def stop_waiting(self, sequence: Sequence) -> None:
        self._awaited.pop(sequence, None)
        if fetch := self._fetches.pop(sequence, None):
            fetch.cancel()

    def fetching(self) -> list[Future[Fetched]]:
        return [fetch for fetch in self._fetches.values() if not fetch.done()]

    def snapshot_places(self, pages: int) -> range:
        return range(max(0, pages - snapshot_pages(self._window)), pages)

    def _plan_skips(self, sequence: Sequence, cached: int, waiting: Iterable[Sequence]) -> None:
        """From each anchor to the tail of the next. Less than a step is not worth its snapshots."""
        if not self._tail or sequence.recording:
            return
        needed = sequence.first_needed // PAGE_TOKENS
        if (needed - cached) * PAGE_TOKENS - self._tail < self._least_skipped:
            return
        own = set(sequence.chain)  # a digest covers all the pages before it
        sequence.anchors |= {len(own.intersection(self._reusable(other))) for other in waiting}
        ends = sorted({cached, needed, *(at for at in sequence.anchors if cached < at < needed)})
        gaps = (range(a * PAGE_TOKENS, b * PAGE_TOKENS - self._tail) for a, b in pairwise(ends))
        sequence.skips = [gap for gap in gaps if len(gap) >= self._least_skipped]

    def _has_snapshot(self, sequence: Sequence, pages: int) -> bool:
        end = pages * PAGE_TOKENS
        return not any(gap.start < end < gap.stop + self._tail for gap in sequence.skips)

    def _prioritize(self, sequence: Sequence, pages: int) -> None:
        if not self._serves(sequence) or not self._has_snapshot(sequence, pages):
            return
        new = {}
        for place in self.snapshot_places(pages):
            digest, page = sequence.chain[place], sequence.window_pages[place]
            if self._pools[Lifetime.WINDOW].prioritize(page, digest):
                new[PageKey(Lifetime.WINDOW, digest)] = page
        if new or not self._window:
            self._tiers.save(sequence.replica, new)
            self._tiers.refresh(sequence.chain[:pages])

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        """The digests of the pages before the first row whose logits are needed."""
        if not self._serves(sequence):
            return []
        sequence.chain = sequence.chain or list(sequence.shared_chain)
        extend_chain(sequence.chain, sequence.tokens, sequence.rows // PAGE_TOKENS, sequence.salt)
        return sequence.chain[: sequence.first_needed // PAGE_TOKENS]

    def _serves(self, sequence: Sequence) -> bool:
        """A trace needs every row computed, and replayed pages are not those of their tokens."""
        return self._enabled and not sequence.recording

    def _has(self, key: PageKey) -> bool:
        return key.digest in self._pools[key.lifetime].named

    def _fetched(self, sequence: Sequence) -> Fetched:
        fetch = self._fetches.get(sequence)
        return fetch.result() if fetch else Fetched(0, 0, {})
