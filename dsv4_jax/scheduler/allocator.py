"""Hands out the numbers of a pool's pages, or of its slots."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class Allocator:
    """Counts each page's holders. A named page that has none can be found until it is taken again.

    Nameless pages are taken first, then named ones, then favoured ones, the longest idle first.
    A page may be given back as soon as its last use is planned: the device runs steps in order.

    Page n lies on shard n mod `shards`, and so must a sequence's page at place n.
    """

    def __init__(self, size: int, shards: int = 1) -> None:
        self.size, self._shards = size, shards
        self.named: dict[bytes, int] = {}
        self.holders: Counter[int] = Counter()
        self._names: dict[int, bytes] = {}
        self._prioritized: set[bytes] = set()
        self._idle: list[list[OrderedDict[int, None]]] = [
            [OrderedDict.fromkeys(range(shard, size, shards)), OrderedDict(), OrderedDict()]
            for shard in range(shards)
        ]

    @property
    def free(self) -> int:
        return self.size - len(self.holders)

    def has_room(self, places: Iterable[int]) -> bool:
        wanted = Counter(place % self._shards for place in places)
        return all(count <= sum(map(len, self._idle[shard])) for shard, count in wanted.items())

    def take(self, place: int = 0) -> int:
        queues = self._idle[place % self._shards]
        page, _ = next(queue for queue in queues if queue).popitem(last=False)
        if name := self._names.pop(page, None):
            del self.named[name]
            self._prioritized.discard(name)
        self.holders[page] = 1
        return page

    def share(self, name: bytes) -> int:
        page = self.named[name]
        self._queue(page).pop(page, None)
        self.holders[page] += 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if others := self.holders.pop(page) - 1:  # raises if it is given back twice
                self.holders[page] = others
            else:
                self._queue(page)[page] = None

    def name(self, page: int, name: bytes) -> bool:
        """Names a held page, in place of any twin. Returns whether the name is new."""
        twin = self.named.get(name)
        if twin is not None and twin != page:
            if twin not in self.holders:
                del self._queue(twin)[twin]
                self._idle[twin % self._shards][0][twin] = None
            del self._names[twin]
        self.named[name], self._names[page] = page, name
        return twin is None

    def prioritize(self, page: int, name: bytes) -> bool:
        """Names a held page, and keeps it longest. Returns whether the favour is new."""
        self.name(page, name)
        new = name not in self._prioritized
        self._prioritized.add(name)
        return new

    def _queue(self, page: int) -> OrderedDict[int, None]:
        name = self._names.get(page)
        return self._idle[page % self._shards][(name is not None) + (name in self._prioritized)]
