"""Moves pages between the device and the tiers, while decoding goes on.

A transfer never keeps a page allocated. A save is a read that is queued among the steps, into a
buffer of its own. A fetch gathers checked values on the host, and only then are pages allocated and
written.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate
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
        """Starts a read, and returns a function that any thread may call to await the words."""

    def write_pages(
        self, replica: int, lifetime: Lifetime, pages: list[int], words: list[np.ndarray]
    ) -> None: ...


class Fetched(NamedTuple):
    """Holds the pages that a fetch has read, and the length of the prefix that they complete."""

    entry_pages: int  # as in `Match`, over the device and the tiers together
    pages: int  # as in `Match`
    values: dict[PageKey, bytes]


class Tiers:
    """Saves every page to every tier, and fetches a page from the first tier that has it."""

    def __init__(self, tiers: Sequence[Tier], device: PageCopier, numerics: bytes = b"") -> None:
        self.tiers, self._device, self.numerics = tiers, device, numerics
        self.shared = [tier for tier in tiers if tier.is_shared]
        self._fetcher = DaemonExecutor(1, "dsv4-fetch")
        self._unloader = ThreadPoolExecutor(1, thread_name_prefix="dsv4-unload")
        self._staged: list[Future[dict[str, bytes]]] = []  # reads that may still be on the device

    def __bool__(self) -> bool:
        return bool(self.tiers)

    def save(self, replica: int, pages: Mapping[PageKey, int]) -> None:
        """Starts copying `pages` from the device to every tier."""
        for lifetime, keys in _tiles(pages if self else {}):
            if len(self._staged) == STAGED_TILES:
                wait([self._staged[0]])  # for the device, and never for a store
            words = self._device.read_pages(replica, lifetime, [pages[key] for key in keys])
            values = self._unloader.submit(self._encode, keys, words)
            self._staged = [read for read in self._staged if not read.done()] + [values]
            for tier in self.tiers:
                tier.put(values.result, len(keys), len(keys) * self._device.page_bytes[lifetime])

    def refresh(self, hashes: Sequence[bytes]) -> None:
        """Marks a prefix that is in use on the device as recently used in the tiers.

        Its first page is marked last, so that the tiers evict the prefix from its end.
        """
        if self:
            names = [self._name(PageKey(Lifetime.ENTRIES, digest)) for digest in reversed(hashes)]
            for tier in self.tiers:
                tier.refresh(names)

    def find_lacking(self, keys: Sequence[PageKey]) -> list[Future[list[PageKey]]]:
        """Asks each shared tier which of a prefix's `keys` it lacks, after the saves so far."""
        pages = {self._name(key): key for key in reversed(keys)}  # in the order of `refresh`
        return [tier.find_lacking(pages) for tier in self.shared if pages]

    def first_pages(self, keys: Collection[PageKey], limit: int) -> list[PageKey]:
        """Returns the first of `keys`, up to the one with which their pages reach `limit` bytes."""
        before = accumulate((self._device.page_bytes[key.lifetime] for key in keys), initial=0)
        return [key for key, size in zip(keys, before, strict=False) if size < limit]

    def fetch(self, hashes: Sequence[bytes], held: Set[PageKey]) -> Future[Fetched]:
        """Starts reading the pages with which a sequence of these page hashes resumes furthest.

        `held` is the pages that the device already has.
        """
        return self._fetcher.submit(self._fetch, hashes, held)

    def load(self, replica: int, pages: Mapping[PageKey, int], fetched: Fetched) -> None:
        """Writes fetched values into the device's `pages`."""
        for lifetime, keys in _tiles(pages):
            words = [words_of(fetched.values[key]) for key in keys]
            self._device.write_pages(replica, lifetime, [pages[key] for key in keys], words)

    def flush(self) -> None:
        for tier in self.tiers:
            tier.flush()

    def _encode(self, keys: list[PageKey], words: Callable[[], np.ndarray]) -> dict[str, bytes]:
        rows = zip(map(self._name, keys), words(), strict=False)
        return {name: encode(name, row) for name, row in rows}

    def _fetch(self, hashes: Sequence[bytes], held: Set[PageKey]) -> Fetched:
        window = self._device.window
        lifetimes = PAGED if window else [Lifetime.ENTRIES]
        all_keys = (PageKey(lifetime, digest) for digest in hashes[::-1] for lifetime in lifetimes)
        names = {key: self._name(key) for key in all_keys if key not in held}
        sources: dict[PageKey, list[Tier]] = {key: [] for key in names}
        counted = [key.lifetime is Lifetime.ENTRIES for key in names]
        for tier in self.tiers:
            for key, present in zip(names, tier.contains([*names.values()], counted), strict=True):
                sources[key] += [tier] * present

        values: dict[PageKey, bytes] = {}
        while True:  # a bad value rules out its tier for that key, which may shorten the match
            match = longest_match(hashes, window, lambda key: key in held or bool(sources[key]))
            missing = [key for key in match.keys if key not in held and key not in values]
            if not missing:
                break
            lifetime, tier = missing[0].lifetime, sources[missing[0]][0]
            batch = [key for key in missing if key.lifetime is lifetime and sources[key][0] is tier]
            found = tier.get([names[key] for key in batch], self._device.page_bytes[lifetime])
            for key, value in zip(batch, found, strict=True):
                if value is None:
                    sources[key].remove(tier)
                else:
                    values[key] = value

        for tier in self.tiers:  # each gets a copy of the fetched pages that it lacks
            for _, keys in _tiles([key for key in reversed(values) if tier not in sources[key]]):
                lacking = {names[key]: values[key] for key in keys}
                tier.put(lacking.copy, len(lacking), sum(map(len, lacking.values())))
        return Fetched(match.entry_pages, match.pages, values)

    def _name(self, key: PageKey) -> str:
        return store_key(self.numerics, key)


def _tiles(pages: Collection[PageKey]) -> Iterator[tuple[Lifetime, list[PageKey]]]:
    """Groups keys by lifetime, and yields them in tiles, each of which is one device copy."""
    for lifetime, size in TILE_PAGES.items():
        keys = [key for key in pages if key.lifetime is lifetime]
        for start in range(0, len(keys), size):
            yield lifetime, keys[start : start + size]
