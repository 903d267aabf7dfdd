"""Holds sequences back, so that those being scheduled use no more adapters than a step can hold."""

from collections import Counter
from collections.abc import Iterator

from dsv4_jax.scheduler.sequence import Sequence


class AdapterQueue:
    """Lets sequences with adapters through in order of arrival, so that no adapter starves."""

    def __init__(self, slots: int) -> None:
        self.waiting: dict[Sequence, None] = {}  # an ordered set
        self._slots = slots
        self._users: Counter[bytes | None] = Counter()  # of those that have been let through

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def take_ready(self) -> Iterator[Sequence]:
        """Yields the sequences up to the first whose adapter has no room."""
        while self.waiting:
            sequence = next(iter(self.waiting))
            if sequence.adapter not in self._users and len(self._users) >= self._slots:
                return
            del self.waiting[sequence]
            self._users[sequence.adapter] += 1
            yield sequence

    def remove(self, sequence: Sequence) -> bool:
        """Forgets a sequence, and returns whether it was still held back."""
        if sequence in self.waiting:
            del self.waiting[sequence]
            return True
        self._users -= Counter([sequence.adapter])
        return False
