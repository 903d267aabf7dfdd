"""Decides which tokens each step computes. It handles only integers, and never sees a device."""

import itertools

from dsv4_jax.scheduler.adapters import AdapterQueue
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.fairness import FairQueue
from dsv4_jax.scheduler.replica import Replica
from dsv4_jax.scheduler.sequence import Chunk, Sequence
from dsv4_jax.tiers import Tiers

SPARE_ROWS = 8  # a shortened step has at least this many rows beyond one decode for each caller


class Scheduler:
    """Assigns sequences to data replicas, and has each replica plan its part of a step.

    A sequence goes to the replica that has its longest prefix, or else to the least loaded. Only
    replicas with a free slot count, so a popular prefix spreads to the others. When none has one, a
    caller that holds two slots more than a waiting caller gives one up.
    """

    def __init__(self, capacity: Capacity, window: int, tiers: Tiers) -> None:
        self.replicas = [Replica(capacity, window, tiers) for _ in range(capacity.replicas)]
        self._unplaced = FairQueue()
        self._adapters = AdapterQueue(capacity.adapters)
        self._arrivals = itertools.count()
        self._traced: set[Sequence] = set()
        self._capacity = capacity

    @property
    def running(self) -> list[Sequence]:
        return [sequence for replica in self.replicas for sequence in replica.running]

    @property
    def counts(self) -> tuple[int, int]:
        """Returns how many sequences run and how many wait. Any thread may ask during a step."""
        running = sum(len(replica.running) for replica in self.replicas)
        unplaced = len(self._unplaced) + len(self._adapters.waiting)
        return running, sum(len(replica.waiting) for replica in self.replicas) + unplaced

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        (self._adapters if sequence.adapter else self._unplaced).add(sequence)
        if sequence.traced:
            self._traced.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Removes a sequence, whether or not it has been assigned to a replica."""
        self._traced.discard(sequence)
        if sequence.adapter and self._adapters.remove(sequence):
            return
        if sequence not in self._unplaced:
            self.replica_of(sequence).remove(sequence)
        self._unplaced.remove(sequence)
        sequence.page_hashes = []  # frees the hashes, since the request may be kept for long

    def schedule(self, drafts: int) -> list[list[Chunk]]:
        """Returns each replica's next chunks, of which a decode has up to `drafts` drafts.

        The step before last must have been committed.
        """
        for sequence in self._adapters.take_ready():
            self._unplaced.add(sequence)
        for replica in self.replicas if self._unplaced else ():
            for sequence in replica.finishing:  # it has left its slot, so its claim ends
                self._unplaced.remove(sequence)
        while self._unplaced and (spare := [r for r in self.replicas if not r.full]):
            sequence = self._unplaced.take_next()
            self._assign(sequence, _best_replica(sequence, spare))
        while self._unplaced and (surplus := self._surplus()):
            needy, replica = self._unplaced.neediest(), self.replica_of(surplus)
            replica.withdraw(surplus)
            self._unplaced.remove(surplus)
            self._unplaced.add(surplus)
            self._assign(self._unplaced.take(needy), replica)
        budget = self._budget()
        return [replica.schedule(budget, drafts) for replica in self.replicas]

    def room_for_drafts(self) -> int:
        """Returns how many drafts each decode can have before another would lose its row."""
        decodes = max(sum(each.decoding for each in replica.running) for replica in self.replicas)
        return max(0, self._budget() // max(1, decodes) - 1)

    def replica_of(self, sequence: Sequence) -> Replica:
        return self.replicas[sequence.replica]

    def _budget(self) -> int:
        """Returns the most rows that each replica's next step may have."""
        budget = self._capacity.step_tokens
        if self._traced:
            budget = min(budget, self._capacity.traced_bucket)
        if self._capacity.short_shared_steps and len(self._unplaced.claims) > 1:
            budget = min(budget, self._short_step())
        return budget

    def _short_step(self) -> int:
        """Returns the rows of a step in which no caller's bulk delays another's next token."""
        decoding = max(
            len({s.caller for s in replica.running if s.planned >= s.prompt_length})
            for replica in self.replicas
        )
        capacity, rows = self._capacity, decoding * (1 + self._capacity.drafts) + SPARE_ROWS
        fitting = (bucket for bucket in capacity.buckets if decoding and bucket >= rows)
        return next(fitting, capacity.step_tokens)

    def _assign(self, sequence: Sequence, replica: Replica) -> None:
        sequence.replica = self.replicas.index(replica)
        replica.waiting.append(sequence)

    def _surplus(self) -> Sequence | None:
        """Returns the sequence that must yield its slot to the neediest caller, if any must."""
        claims = self._unplaced.claims
        most = max(claims.values())
        if most < 2 or most < claims[self._unplaced.neediest()] + 2:
            return None
        richest = max(claims, key=claims.__getitem__)
        placed = (s for replica in self.replicas for s in (*replica.running, *replica.waiting))
        held = (sequence for sequence in placed if sequence.caller == richest)
        return max(held, key=lambda s: (s.slot is None, s.priority, s.arrival))


def _best_replica(sequence: Sequence, replicas: list[Replica]) -> Replica:
    if len(replicas) == 1:
        return replicas[0]
    return max(replicas, key=lambda r: (r.prefixes.cached_pages(sequence), -r.load))
