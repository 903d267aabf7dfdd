"""Hashes pages by the tokens that made them, and finds how much of a prompt can be resumed."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime, snapshot_pages


class PageKey(NamedTuple):
    """Identifies a cached page of entries, or a cached window page."""

    lifetime: Lifetime
    digest: bytes  # of the salt, any adapter, and every token up to the page's end


def extend_page_hashes(
    hashes: list[bytes],
    tokens: Sequence[int],
    pages: int,
    salt: str | None,
    adapter: bytes | None = None,  # the digest of a LoRA adapter's contents
) -> None:
    """Extends `hashes`, a sequence's page hashes in order, to cover at least `pages` pages."""
    root = ascii((salt, adapter) if adapter else salt).encode()
    for start in range(len(hashes) * PAGE_TOKENS, pages * PAGE_TOKENS, PAGE_TOKENS):
        before = hashes[-1] if hashes else hashlib.sha256(root).digest()
        page = array("I", tokens[start : start + PAGE_TOKENS])
        hashes.append(hashlib.sha256(before + page.tobytes()).digest())


def keys_to_resume(hashes: Sequence[bytes], window: int) -> list[PageKey]:
    """Returns what resuming after the pages of `hashes` needs: their entries, then the snapshot."""
    snapshot = hashes[max(0, len(hashes) - snapshot_pages(window)) :]
    entries = [PageKey(Lifetime.ENTRIES, digest) for digest in hashes]
    return entries + [PageKey(Lifetime.WINDOW, digest) for digest in snapshot]


class Match(NamedTuple):
    """Describes the cached prefix of a prompt. Its lengths count pages."""

    entry_pages: int  # the length of the longest prefix whose entries are cached
    pages: int  # the length of the longest such prefix that also ends in a snapshot
    keys: list[PageKey]  # what resuming there needs: the entries, then the snapshot


def longest_match(hashes: Sequence[bytes], window: int, has: Callable[[PageKey], bool]) -> Match:
    """Returns the longest prefix of the page hashes whose entries and snapshot satisfy `has`."""
    entries = [PageKey(Lifetime.ENTRIES, digest) for digest in hashes]
    entry_pages = next((index for index, key in enumerate(entries) if not has(key)), len(hashes))
    for pages in range(entry_pages, 0, -1):
        start = max(0, pages - snapshot_pages(window))
        snapshot = [PageKey(Lifetime.WINDOW, digest) for digest in hashes[start:pages]]
        if all(map(has, snapshot)):
            return Match(entry_pages, pages, entries[:pages] + snapshot)
    return Match(entry_pages, 0, [])
