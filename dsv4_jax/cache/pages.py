"""Defines the page, the unit in which the KV cache is allocated, shared and copied."""

import enum

PAGE_TOKENS = 128


class Lifetime(enum.Enum):
    """Says what a pool's unit of allocation is, and how long a sequence holds one."""

    ENTRIES = enum.auto()  # a page, until the sequence ends
    WINDOW = enum.auto()  # a page, until the window has moved past it
    SLOT = enum.auto()  # a ring that belongs to the sequence's slot


PAGED = Lifetime.ENTRIES, Lifetime.WINDOW


def snapshot_pages(window: int) -> int:
    """Returns how many window pages before a page boundary are needed to resume from it."""
    return max(1, -(-(window - 1) // PAGE_TOKENS)) if window else 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


# A tile is the pages in one copy between device and host. For Flash, either kind is about 4 MB.
TILE_PAGES = {Lifetime.ENTRIES: 8, Lifetime.WINDOW: 1}
STAGED_TILES = 32  # the most tiles that wait on the device to be copied to the host
