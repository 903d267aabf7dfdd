"""Allocates the pages of a pool, or the slots of a replica, by number."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class Allocator:
    """Counts the references to each page, and evicts cached pages that have none.

    A page that is cached under its hash can be found until it is allocated again.
    Uncached pages are allocated first, then cached ones, then prioritised ones, each in LRU order.
    A page may be released as soon as its last use is planned: the device runs steps in order.

    Page n lies on shard n mod `shards`, and so must the page at index n of a page table.
    """

    def __init__(self, size: int, shards: int = 1) -> None:
        self.size, self._shards = size, shards
        self.cached: dict[bytes, int] = {}  # pages, by hash
        self.ref_counts: Counter[int] = Counter()  # reference counts of the pages in use
        self._digests: dict[int, bytes] = {}
        self._prioritized: set[bytes] = set()
        # Each shard has three queues of free pages: uncached, cached and prioritised.
        self._idle: list[list[OrderedDict[int, None]]] = [
            [OrderedDict.fromkeys(range(shard, size, shards)), OrderedDict(), OrderedDict()]
            for shard in range(shards)
        ]

    @property
    def free(self) -> int:
        return self.size - len(self.ref_counts)

    def has_room(self, page_indices: Iterable[int]) -> bool:
        """Returns whether the shards have a free page for each of `page_indices`."""
        wanted = Counter(index % self._shards for index in page_indices)
        return all(count <= sum(map(len, self._idle[shard])) for shard, count in wanted.items())

    def allocate(self, page_index: int = 0) -> int:
        """Allocates a page on the shard of `page_index`, and evicts whatever it had cached."""
        queues = self._idle[page_index % self._shards]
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

    def _idle_queue(self, page: int) -> OrderedDict[int, None]:
        digest = self._digests.get(page)
        return self._idle[page % self._shards][(digest is not None) + (digest in self._prioritized)]
