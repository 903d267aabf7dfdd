"""Allocates the pages of a pool, or the slots of a replica, by number."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class Allocator:
    """Counts the references to each page, and evicts cached pages that have none.

    A page that is cached under its hash can be found until it is allocated again.
    Uncached pages are allocated first, then cached ones, then prioritised ones, each in LRU order.
    A page may be released as soon as its last use is planned: the device runs steps in order.

    Page n lies on shard n mod `shards`. A sequence's pages lie on consecutive shards, going round
    from its first shard. Shard numbers that are given here go round too.
    """

    def __init__(self, size: int, shards: int = 1) -> None:
        self.size, self._shards = size, shards
        self.cached: dict[bytes, int] = {}  # pages, by hash
        self.ref_counts: Counter[int] = Counter()  # reference counts of the pages in use
        self._digests: dict[int, bytes] = {}
        self._prioritized: set[bytes] = set()
        self._next_shard = 0  # the one after that of the newest page
        # Each shard has three queues of free pages: uncached, cached and prioritised.
        self._idle: list[list[OrderedDict[int, None]]] = [
            [OrderedDict.fromkeys(range(shard, size, shards)), OrderedDict(), OrderedDict()]
            for shard in range(shards)
        ]

    @property
    def free(self) -> int:
        return self.size - len(self.ref_counts)

    def has_room(self, shards: Iterable[int]) -> bool:
        """Returns whether there is a free page for each item of `shards`, on that shard."""
        wanted = Counter(shard % self._shards for shard in shards)
        return all(count <= self._free_on(shard) for shard, count in wanted.items())

    def has_cached(self, digest: bytes, shard: int) -> bool:
        """Returns whether a page is cached under `digest`, and lies on `shard`."""
        return digest in self.cached and (self.cached[digest] - shard) % self._shards == 0

    def first_shard(self, pages: int, final_pages: int, preferred: int | None) -> int:
        """Chooses the first shard of a sequence that needs `pages` now, and `final_pages` at most.

        That is the `preferred` one if there is one, or else the one from which the pages fit best.
        Equally good shards take turns, so that their cached pages age alike.
        """
        count, (rounds, larger_shards) = self._shards, divmod(self.size, self._shards)
        # A sequence that nearly fills an uneven pool must end on the shards that have a page more.
        beyond = final_pages - rounds * count
        allowed = range(count if beyond <= 0 else max(1, larger_shards - beyond + 1))
        if preferred is not None and preferred % count in allowed:
            return preferred % count

        def merit(first: int) -> tuple[int, int]:
            last_round = range(first, first + (pages % count or count))
            return min(map(self._free_on, last_round)), -((first - self._next_shard) % count)

        return max(allowed, key=merit)

    def allocate(self, shard: int = 0) -> int:
        """Allocates a page on `shard`, and evicts whatever it had cached."""
        queues, self._next_shard = self._idle[shard % self._shards], shard + 1
        page, _ = next(queue for queue in queues if queue).popitem(last=False)
        if digest := self._digests.pop(page, None):
            del self.cached[digest]
            self._prioritized.discard(digest)
        self.ref_counts[page] = 1
        return page

    def share(self, digest: bytes) -> int:
        """Adds a reference to the page that is cached under `digest`, and returns the page."""
        page = self.cached[digest]
        self._idle_queue(page).pop(page, None)
        self.ref_counts[page] += 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if others := self.ref_counts.pop(page) - 1:  # raises if it is released twice
                self.ref_counts[page] = others
            else:
                self._idle_queue(page)[page] = None

    def cache(self, page: int, digest: bytes) -> bool:
        """Caches a held page under `digest`, replacing any duplicate. Returns whether it is new."""
        duplicate = self.cached.get(digest)
        if duplicate is not None and duplicate != page:
            if duplicate not in self.ref_counts:
                del self._idle_queue(duplicate)[duplicate]
                self._idle[duplicate % self._shards][0][duplicate] = None
            del self._digests[duplicate]
        self.cached[digest], self._digests[page] = page, digest
        return duplicate is None

    def prioritize(self, page: int, digest: bytes) -> bool:
        """Caches a held page, to be evicted last. Returns whether it was not prioritised before."""
        self.cache(page, digest)
        new = digest not in self._prioritized
        self._prioritized.add(digest)
        return new

    def _free_on(self, shard: int) -> int:
        return sum(map(len, self._idle[shard % self._shards]))

    def _idle_queue(self, page: int) -> OrderedDict[int, None]:
        digest = self._digests.get(page)
        return self._idle[page % self._shards][(digest is not None) + (digest in self._prioritized)]
