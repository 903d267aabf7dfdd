"""Defines the page, the unit in which the KV cache is allocated, shared and copied."""

import enum

PAGE_TOKENS = 128


class Lifetime(enum.Enum):
    """What a pool's unit is, and how long a request holds one."""

    ENTRIES = enum.auto()  # a page, until the request ends
    WINDOW = enum.auto()  # a page, until the window has moved past it
    SLOT = enum.auto()  # a ring that belongs to the request's slot


PAGED = Lifetime.ENTRIES, Lifetime.WINDOW


def snapshot_pages(window: int) -> int:
    """The window pages before a page boundary that are needed to go on from it."""
    return max(1, -(-(window - 1) // PAGE_TOKENS)) if window else 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


TILE_PAGES = {Lifetime.ENTRIES: 8, Lifetime.WINDOW: 1}  # about 4 MB either way, for Flash
STAGED_TILES = 32  # the most that wait on the device to be copied to the host
