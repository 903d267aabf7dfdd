"""Decides which tokens each step computes. It handles only integers, and never sees a device."""

from collections import OrderedDict

from dsv4_jax.engine.capacity import Capacity
from dsv4_jax.engine.replica import Replica
from dsv4_jax.engine.sequence import Chunk, Sequence
from dsv4_jax.engine.tiers import Tiers


class Scheduler:
    """A sequence goes to the replica that has its longest prefix, or else to the least loaded.

    It waits for one that has a slot to spare, so that a popular prefix spreads to the others.
    """

    def __init__(self, capacity: Capacity, window: int, tiers: Tiers) -> None:
        self.replicas = [Replica(capacity, window, tiers) for _ in range(capacity.replicas)]
        self._unplaced: OrderedDict[Sequence, None] = OrderedDict()
        self._recorded: set[Sequence] = set()
        self._capacity = capacity

    @property
    def running(self) -> list[Sequence]:
        return [sequence for replica in self.replicas for sequence in replica.running]

    @property
    def counts(self) -> tuple[int, int]:
        """How many are running and waiting. Another thread may ask during a step."""
        running = sum(len(replica.running) for replica in self.replicas)
        return running, sum(len(replica.waiting) for replica in self.replicas) + len(self._unplaced)

    def add(self, sequence: Sequence) -> None:
        self._unplaced[sequence] = None
        if sequence.recording:
            self._recorded.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, wherever it stands."""
        self._recorded.discard(sequence)
        if sequence in self._unplaced:
            del self._unplaced[sequence]
        else:
            self.replica_of(sequence).remove(sequence)

    def schedule(self) -> list[list[Chunk]]:
        """Each replica's next chunks. Those of the step before last must have been committed."""
        while self._unplaced and (spare := [each for each in self.replicas if not each.full]):
            sequence, _ = self._unplaced.popitem(last=False)
            replica = _best_for(sequence, spare)
            sequence.replica = self.replicas.index(replica)
            replica.add(sequence)
        budget = self._capacity.step_tokens
        if self._recorded:
            budget = min(budget, self._capacity.traced_bucket)
        return [replica.schedule(budget) for replica in self.replicas]

    def replica_of(self, sequence: Sequence) -> Replica:
        return self.replicas[sequence.replica]


def _best_for(sequence: Sequence, replicas: list[Replica]) -> Replica:
    if len(replicas) == 1:
        return replicas[0]
    return max(replicas, key=lambda each: (each.prefixes.cached_pages(sequence), -each.load))
