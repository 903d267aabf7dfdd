"""Turns tokens into text as they arrive, and watches it for stop strings."""

import bisect
import codecs
from collections.abc import Sequence


class TextStream:
    """Detokenises one choice. `text` only ever grows, so its deltas join to the whole reply."""

    def __init__(self, stops: Sequence[str] = (), *, include_stop: bool = False) -> None:
        self.text = ""
        self._held = ""  # may yet turn out to begin a stop string
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_bytes: bytes, *, may_stop: bool = True) -> str | None:
        """Adds a token. Returns the stop string that it completes, which closes the stream."""
        searched = len(self._held)
        self._held += self._decoder.decode(token_bytes)
        if may_stop and (found := self._first_stop(searched)):
            end, start, stop = found
            self._held = self._held[: end if self._include_stop else start]
            self._decoder.reset()
            self.close()
            return stop
        safe = self._safe_length()
        self.text += self._held[:safe]
        self._held = self._held[safe:]
        return None

    def close(self) -> None:
        """Releases what was held back. An unfinished character becomes U+FFFD."""
        self.text += self._held + self._decoder.decode(b"", final=True)
        self._held = ""

    def _first_stop(self, searched: int) -> tuple[int, int, str] | None:
        """Returns the end, start and text of the stop string that ends first, longest on a tie."""
        for end in range(searched + 1, len(self._held) + 1) if self._stops else ():
            if self._held.endswith(self._stops, 0, end):
                stop = max((it for it in self._stops if self._held.endswith(it, 0, end)), key=len)
                return end, end - len(stop), stop
        return None

    def _safe_length(self) -> int:
        """Returns how many of the held characters cannot be part of a stop string."""
        for start in range(len(self._held) if self._stops else 0):
            # If any stop string begins with this text, so does the first that sorts after it.
            index = bisect.bisect_left(self._stops, rest := self._held[start:])
            if index < len(self._stops) and self._stops[index].startswith(rest):
                return start
        return len(self._held)
