"""Hashes pages by the tokens that made them, and finds how much of a prompt can be resumed."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime, snapshot_pages


class PageKey(NamedTuple):
    """Identifies a cached page of entries, or a cached window page."""

    lifetime: Lifetime
    digest: bytes  # of the salt, and of every token up to the page's end


def extend_page_hashes(
    chain: list[bytes], tokens: Sequence[int], pages: int, salt: str | None
) -> None:
    """Extends `chain`, a sequence's page hashes in order, to cover at least `pages` pages."""
    for start in range(len(chain) * PAGE_TOKENS, pages * PAGE_TOKENS, PAGE_TOKENS):
        before = chain[-1] if chain else hashlib.sha256(ascii(salt).encode()).digest()
        page = array("I", tokens[start : start + PAGE_TOKENS])
        chain.append(hashlib.sha256(before + page.tobytes()).digest())


class Match(NamedTuple):
    """Describes the cached prefix of a prompt. Its lengths count pages."""

    seen: int  # the length of the longest prefix whose entries are cached
    pages: int  # the length of the longest such prefix that also ends in a snapshot
    keys: list[PageKey]  # what resuming there needs: the entries, then the snapshot


def longest_match(chain: Sequence[bytes], window: int, has: Callable[[PageKey], bool]) -> Match:
    """Returns the longest prefix of the page hashes whose entries and snapshot satisfy `has`."""
    entries = [PageKey(Lifetime.ENTRIES, digest) for digest in chain]
    seen = next((index for index, key in enumerate(entries) if not has(key)), len(chain))
    span = snapshot_pages(window)
    for pages in range(seen, 0, -1):
        snapshot = [
            PageKey(Lifetime.WINDOW, digest) for digest in chain[max(0, pages - span) : pages]
        ]
        if all(map(has, snapshot)):
            return Match(seen, pages, entries[:pages] + snapshot)
    return Match(seen, 0, [])
