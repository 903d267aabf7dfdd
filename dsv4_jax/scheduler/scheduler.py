"""Decides which tokens each step computes. It handles only integers, and never sees a device."""

import itertools

from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.fairness import FairQueue
from dsv4_jax.scheduler.replica import Replica
from dsv4_jax.scheduler.sequence import Chunk, Sequence
from dsv4_jax.tiers import Tiers

SPARE_ROWS = 8  # that a short step has at least, beside one decode for each caller


class Scheduler:
    """A sequence goes to the replica that has its longest prefix, or else to the least loaded.

    It waits for one that has a slot to spare, so that a popular prefix spreads to the others.
    When none has, a caller with two slots more than another that waits gives one up.
    """

    def __init__(self, capacity: Capacity, window: int, tiers: Tiers) -> None:
        self.replicas = [Replica(capacity, window, tiers) for _ in range(capacity.replicas)]
        self._unplaced = FairQueue()
        self._arrivals = itertools.count()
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
        sequence.arrival = next(self._arrivals)
        self._unplaced.add(sequence)
        if sequence.recording:
            self._recorded.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, wherever it stands."""
        self._recorded.discard(sequence)
        if sequence not in self._unplaced:
            self.replica_of(sequence).remove(sequence)
        self._unplaced.remove(sequence)
        sequence.chain = []  # its request may live on for long

    def schedule(self) -> list[list[Chunk]]:
        """Each replica's next chunks. Those of the step before last must have been committed."""
        for replica in self.replicas if self._unplaced else ():
            for sequence in replica.finishing:  # which has left its slot
                self._unplaced.remove(sequence)
        while self._unplaced and (spare := [each for each in self.replicas if not each.full]):
            sequence = self._unplaced.take_next()
            self._place(sequence, _best_for(sequence, spare))
        while self._unplaced and (surplus := self._surplus()):
            needy, replica = self._unplaced.neediest(), self.replica_of(surplus)
            replica.withdraw(surplus)
            self._unplaced.remove(surplus)
            self._unplaced.add(surplus)
            self._place(self._unplaced.take(needy), replica)
        budget = self._capacity.step_tokens
        if self._recorded:
            budget = min(budget, self._capacity.traced_bucket)
        if self._capacity.short_shared_steps and len(self._unplaced.claims) > 1:
            budget = min(budget, self._short_step())
        return [replica.schedule(budget) for replica in self.replicas]

    def replica_of(self, sequence: Sequence) -> Replica:
        return self.replicas[sequence.replica]

    def _short_step(self) -> int:
        """Returns the rows of a step in which no caller's bulk delays another's next token."""
        decoding = max(
            len({each.caller for each in replica.running if each.planned >= each.prompt_length})
            for replica in self.replicas
        )
        capacity, rows = self._capacity, decoding * (1 + self._capacity.drafts) + SPARE_ROWS
        fitting = (bucket for bucket in capacity.buckets if decoding and bucket >= rows)
        return next(fitting, capacity.step_tokens)

    def _place(self, sequence: Sequence, replica: Replica) -> None:
        sequence.replica = self.replicas.index(replica)
        replica.add(sequence)

    def _surplus(self) -> Sequence | None:
        """Returns the sequence that must yield its slot to the neediest caller, if any must."""
        claims = self._unplaced.claims
        most = max(claims.values())
        if most < 2 or most < claims[self._unplaced.neediest()] + 2:
            return None
        richest = max(claims, key=claims.__getitem__)
        placed = (each for one in self.replicas for each in (*one.running, *one.waiting))
        held = (each for each in placed if each.caller == richest)
        return max(held, key=lambda each: (each.slot is None, each.priority, each.arrival))


def _best_for(sequence: Sequence, replicas: list[Replica]) -> Replica:
    if len(replicas) == 1:
        return replicas[0]
    return max(replicas, key=lambda each: (each.prefixes.cached_pages(sequence), -each.load))
