"""Moves pages between the device and the tiers, beside decoding.

No copy ever holds a page. A save is a read queued among the steps, into a buffer of its own. A
fetch gathers checked values on the host, and only then are pages taken and written.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol

import numpy as np

from dsv4_jax.cache.keys import PageKey, longest_match
from dsv4_jax.cache.pages import PAGED, STAGED_TILES, TILE_PAGES, Lifetime
from dsv4_jax.tiers.daemons import DaemonExecutor
from dsv4_jax.tiers.tier import Tier
from dsv4_jax.tiers.values import encode, store_key, words_of


class PageCopier(Protocol):
    """Copies up to a tile of pages, in order with the steps, and without waiting."""

    window: int
    page_bytes: dict[Lifetime, int]

    def read_pages(
        self, replica: int, lifetime: Lifetime, pages: list[int]
    ) -> Callable[[], np.ndarray]:
        """Returns a function that waits for their words. Any thread may call it."""

    def write_pages(
        self, replica: int, lifetime: Lifetime, pages: list[int], words: list[np.ndarray]
    ) -> None: ...


class Fetched(NamedTuple):
    seen: int  # as in `Match`, over the device and the tiers together
    pages: int
    values: dict[PageKey, bytes]


class Tiers:
    """Every tier is offered every page. The first that has one serves it."""

    def __init__(self, tiers: Sequence[Tier], device: PageCopier, numerics: bytes = b"") -> None:
        self.tiers, self._device, self._numerics = tiers, device, numerics
        self._fetcher = DaemonExecutor(1, "dsv4-fetch")
        self._unloader = ThreadPoolExecutor(1, thread_name_prefix="dsv4-unload")
        self._staged: list[Future[dict[str, bytes]]] = []  # reads that may still be on the device

    def __bool__(self) -> bool:
        return bool(self.tiers)

    def save(self, replica: int, pages: Mapping[PageKey, int]) -> None:
        for lifetime, keys in _tiles(pages if self else {}):
            if len(self._staged) == STAGED_TILES:
                wait([self._staged[0]])  # for the device, and never for a store
            words = self._device.read_pages(replica, lifetime, [pages[key] for key in keys])
            values = self._unloader.submit(self._encode, keys, words)
            self._staged = [each for each in self._staged if not each.done()] + [values]
            for tier in self.tiers:
                tier.put(values.result, len(keys), len(keys) * self._device.page_bytes[lifetime])

    def refresh(self, chain: Sequence[bytes]) -> None:
        """Keeps a prefix that is busy on the device from ageing in the tiers, its start longest."""
        if self:
            names = [self._name(PageKey(Lifetime.ENTRIES, digest)) for digest in reversed(chain)]
            for tier in self.tiers:
                tier.refresh(names)

    def fetch(self, chain: Sequence[bytes], held: Set[PageKey]) -> Future[Fetched]:
        """What the device, which has `held`, lacks to resume as far along `chain` as possible."""
        return self._fetcher.submit(self._fetch, chain, held)

    def load(self, replica: int, pages: Mapping[PageKey, int], fetched: Fetched) -> None:
        for lifetime, keys in _tiles(pages):
            words = [words_of(fetched.values[key]) for key in keys]
            self._device.write_pages(replica, lifetime, [pages[key] for key in keys], words)

    def flush(self) -> None:
        for tier in self.tiers:
            tier.flush()

    def _encode(self, keys: list[PageKey], words: Callable[[], np.ndarray]) -> dict[str, bytes]:
        rows = zip(map(self._name, keys), words(), strict=False)
        return {name: encode(name, row) for name, row in rows}

    def _fetch(self, chain: Sequence[bytes], held: Set[PageKey]) -> Fetched:
        kept = PAGED if self._device.window else [Lifetime.ENTRIES]
        every = (PageKey(lifetime, digest) for digest in reversed(chain) for lifetime in kept)
        names = {key: self._name(key) for key in every if key not in held}
        sources: dict[PageKey, list[Tier]] = {key: [] for key in names}
        counted = [key.lifetime is Lifetime.ENTRIES for key in names]
        for tier in self.tiers:
            for key, there in zip(names, tier.contains([*names.values()], counted), strict=True):
                sources[key] += [tier] * there

        values: dict[PageKey, bytes] = {}
        while True:  # a value that turns out bad costs its source, and may shorten the match
            match = longest_match(
                chain, self._device.window, lambda k: k in held or bool(sources[k])
            )
            missing = [key for key in match.keys if key not in held and key not in values]
            if not missing:
                break
            lifetime, tier = missing[0].lifetime, sources[missing[0]][0]
            asked = [key for key in missing if key.lifetime is lifetime and sources[key][0] is tier]
            found = tier.get([names[key] for key in asked], self._device.page_bytes[lifetime])
            for key, value in zip(asked, found, strict=True):
                if value is None:
                    sources[key].remove(tier)
                else:
                    values[key] = value

        for tier in self.tiers:
            for _, keys in _tiles([key for key in reversed(values) if tier not in sources[key]]):
                lacking = {names[key]: values[key] for key in keys}
                tier.put(lacking.copy, len(lacking), sum(map(len, lacking.values())))
        return Fetched(match.seen, match.pages, values)

    def _name(self, key: PageKey) -> str:
        return store_key(self._numerics, key)


def _tiles(pages: Collection[PageKey]) -> Iterator[tuple[Lifetime, list[PageKey]]]:
    for lifetime, size in TILE_PAGES.items():
        keys = [key for key in pages if key.lifetime is lifetime]
        for start in range(0, len(keys), size):
            yield lifetime, keys[start : start + size]
