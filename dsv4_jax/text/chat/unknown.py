"""Handles names that a client sends and we do not know. Clients add some every month."""

import functools
from collections.abc import Collection

from absl import logging

LONGEST_NAME = 64
MOST_LOGGED = 1000
_logged: set[tuple[str, str]] = set()


def warn_ignored(what: str, name: object) -> None:
    """Logs, the first time only, that the `what` called `name` has no effect."""
    key = what, str(name)[:LONGEST_NAME]
    if key not in _logged and len(_logged) < MOST_LOGGED:
        _logged.add(key)
        logging.warning("The %s %r is passed over.", *key)


def check_spelling(what: str, name: str, known: Collection[str]) -> None:
    """Refuses a name that is one typo away from a known one, since that was surely meant."""
    if len(name) > LONGEST_NAME:
        return
    shared, meant = max(((len(_slips(name) & _slips(it)), it) for it in known), default=(0, ""))
    if shared:
        raise ValueError(f"The {what} {name!r} is not known. Did you mean {meant!r}?")


@functools.lru_cache(maxsize=1024)
def _slips(name: str) -> frozenset[str]:
    """Returns `name` normalised, whole and with each letter left out.

    Two names share one of these if a letter was added, lost, changed or moved.
    """
    plain = name.lower().replace("_", "").replace("-", "")
    shorter = (plain[:at] + plain[at + 1 :] for at in range(len(plain)) if len(plain) > 3)
    return frozenset([plain, *shorter])
