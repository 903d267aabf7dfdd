"""The orders in which callers get slots and a step's rows. None of them changes a result."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable

from dsv4_jax.scheduler.sequence import Sequence

PATIENCE = 16  # slots in a row that may go past the caller that has waited longest


class FairQueue:
    """Holds the sequences that have no claim on a slot yet.

    The next slot goes to the caller that has the fewest, then to the lowest priority, then to the
    oldest. So that no priority starves anyone, a caller is passed only `PATIENCE` times once it is
    the one that has waited longest.
    """

    def __init__(self) -> None:
        self.claims: Counter[Hashable] = Counter()  # on slots, by caller
        self._claimants: set[Sequence] = set()
        self._sequences: set[Sequence] = set()
        self._heaps: OrderedDict[Hashable, list[tuple[int, int, Sequence]]] = OrderedDict()
        self._ranks: dict[Hashable, tuple[int, int, int]] = {}
        self._passes = 0

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    def add(self, sequence: Sequence) -> None:
        self._sequences.add(sequence)
        heap = self._heaps.setdefault(sequence.caller, [])
        heapq.heappush(heap, (sequence.priority, sequence.arrival, sequence))
        self._rank(sequence.caller)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out of the queue, or ends the claim that it has been given."""
        self._sequences.discard(sequence)
        if sequence in self._claimants:
            self._claimants.remove(sequence)
            if left := self.claims.pop(sequence.caller) - 1:
                self.claims[sequence.caller] = left
        self._rank(sequence.caller)

    def neediest(self) -> Hashable:
        return min(self._ranks, key=self._ranks.__getitem__)

    def take_next(self) -> Sequence:
        longest_waiting = next(iter(self._heaps))
        return self.take(longest_waiting if self._passes >= PATIENCE else self.neediest())

    def take(self, caller: Hashable) -> Sequence:
        self._passes = 0 if caller == next(iter(self._heaps)) else self._passes + 1
        *_, sequence = heapq.heappop(self._heaps[caller])
        self._sequences.remove(sequence)
        self._heaps.move_to_end(caller)
        self._claimants.add(sequence)
        self.claims[caller] += 1
        self._rank(caller)
        return sequence

    def _rank(self, caller: Hashable) -> None:
        heap = self._heaps.get(caller, [])
        while heap and heap[0][2] not in self._sequences:  # removed ones go as they reach the top
            heapq.heappop(heap)
        if heap:
            self._ranks[caller] = self.claims[caller], *heap[0][:2]
        elif caller in self._heaps:
            del self._heaps[caller], self._ranks[caller]


class Rotation:
    """Orders the callers that want rows for their prompts, so that each leads a step in turn.

    A step is not cut into equal shares, which would make every prompt of a burst finish last.
    """

    def __init__(self) -> None:
        self._order: list[Hashable] = []
        self._served: list[Hashable] = []

    def order(self, callers: Iterable[Hashable]) -> list[Hashable]:
        """Returns `callers` for the next step: those passed over, new ones, then those served."""
        wanting = dict.fromkeys(callers)
        # The last to be served had only what the others left, so it keeps its place.
        served = dict.fromkeys(self._served[:-1] or self._served)
        ahead = dict.fromkeys(each for each in (*self._order, *wanting) if each not in served)
        self._order, self._served = [each for each in (*ahead, *served) if each in wanting], []
        return self._order

    def note_served(self, caller: Hashable) -> None:
        self._served.append(caller)


def by_caller(sequences: Iterable[Sequence]) -> dict[Hashable, list[Sequence]]:
    groups: dict[Hashable, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.caller, []).append(sequence)
    return groups
