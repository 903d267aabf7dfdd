"""Decides the order in which callers get slots and a step's rows. No order changes a result."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable

from dsv4_jax.scheduler.sequence import Sequence

PATIENCE = 16  # how many times in a row the caller that has waited longest may be passed over


class FairQueue:
    """Holds the sequences that have no claim on a slot yet.

    The next slot goes to the caller that has the fewest, then to the lowest `priority`, then to the
    oldest sequence. So that no priority starves anyone, the caller that has waited longest is
    passed over at most `PATIENCE` times.
    """

    def __init__(self) -> None:
        self.claims: Counter[Hashable] = Counter()  # the slots held by or promised to each caller
        self._claimants: set[Sequence] = set()
        self._sequences: set[Sequence] = set()
        self._heaps: OrderedDict[Hashable, list[tuple[int, int, Sequence]]] = OrderedDict()
        self._ranks: dict[Hashable, tuple[int, int, int]] = {}
        self._times_passed = 0

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    def add(self, sequence: Sequence) -> None:
        self._sequences.add(sequence)
        heap = self._heaps.setdefault(sequence.caller, [])
        heapq.heappush(heap, (sequence.priority, sequence.arrival, sequence))
        self._update_rank(sequence.caller)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out of the queue, or ends the claim that it has been given."""
        self._sequences.discard(sequence)
        if sequence in self._claimants:
            self._claimants.remove(sequence)
            if left := self.claims.pop(sequence.caller) - 1:
                self.claims[sequence.caller] = left
        self._update_rank(sequence.caller)

    def neediest(self) -> Hashable:
        """Returns the waiting caller that ranks first by claims, then priority, then arrival."""
        return min(self._ranks, key=self._ranks.__getitem__)

    def take_next(self) -> Sequence:
        """Pops the sequence that gets the next slot."""
        longest_waiting = next(iter(self._heaps))
        return self.take(longest_waiting if self._times_passed >= PATIENCE else self.neediest())

    def take(self, caller: Hashable) -> Sequence:
        """Pops the first sequence of `caller`, and gives it a claim on a slot."""
        self._times_passed = 0 if caller == next(iter(self._heaps)) else self._times_passed + 1
        *_, sequence = heapq.heappop(self._heaps[caller])
        self._sequences.remove(sequence)
        self._heaps.move_to_end(caller)
        self._claimants.add(sequence)
        self.claims[caller] += 1
        self._update_rank(caller)
        return sequence

    def _update_rank(self, caller: Hashable) -> None:
        heap = self._heaps.get(caller, [])
        while heap and heap[0][2] not in self._sequences:  # drops removed sequences lazily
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
        """Orders `callers` for the next step: those passed over, new ones, then those served."""
        wanting = dict.fromkeys(callers)
        # The last to be served had only the rows that the others left, so it keeps its turn.
        served = dict.fromkeys(self._served[:-1] or self._served)
        ahead = dict.fromkeys(caller for caller in (*self._order, *wanting) if caller not in served)
        self._order = [caller for caller in (*ahead, *served) if caller in wanting]
        self._served = []
        return self._order

    def note_served(self, caller: Hashable) -> None:
        self._served.append(caller)


def by_caller(sequences: Iterable[Sequence]) -> dict[Hashable, list[Sequence]]:
    groups: dict[Hashable, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.caller, []).append(sequence)
    return groups
