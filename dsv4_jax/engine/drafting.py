"""Chooses how many drafts each step verifies, from how often they are accepted and what they cost.

No choice changes an output. The workers see only the chunks, so every host does as this one says.
"""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.scheduler import Scheduler
from dsv4_jax.scheduler.sequence import Chunk, Sequence

# A sequence's acceptance starts from the engine's, and the engine's from this. Each returns there
# as its evidence fades, so drafts that were stopped are tried again now and then.
HOPED_RATE = 0.8
PRIOR_DRAFTS = 2  # how many verified drafts that starting point counts for
SEQUENCE_FADE, ENGINE_FADE = 0.97, 0.995  # the share of the evidence that outlasts a step

FEWEST_TIMES, MOST_TIMES = 3, 5  # a cost is the median of so many, which ignores a stall
RETIMING_STEPS = 512  # costs change as contexts grow, so after so many steps they are taken anew
HOPED_COST = 0.1  # of a draft, in plain steps, until it has been timed
VERIFYING_SHARE = 0.5  # of a draft's cost. The rest, proposing it, is spent even if it is dropped


@dataclass
class Acceptance:
    """Estimates the chance that a draft is accepted, once those before it have been."""

    accepted: float = 0.0
    rejected: float = 0.0

    def add(self, verified: int, accepted: int) -> None:
        self.accepted += accepted
        self.rejected += accepted < verified  # those after the first to fail were not put to a test

    def fade(self, share: float) -> None:
        self.accepted *= share
        self.rejected *= share

    def rate(self, prior: float) -> float:
        tested = self.accepted + self.rejected
        return (self.accepted + PRIOR_DRAFTS * prior) / (tested + PRIOR_DRAFTS)


class Costs:
    """Holds the times of decode steps of about one batch size, by their number of drafts."""

    def __init__(self, most_drafts: int) -> None:
        self._most, self._steps = most_drafts, 0
        self._times: dict[int, deque[float]] = {}

    def add(self, drafts: int, seconds: float) -> None:
        times = self._times.setdefault(drafts, deque(maxlen=MOST_TIMES))
        times.append(seconds)
        self._steps += 1
        if self._steps % RETIMING_STEPS == 0:
            self._times = {drafts: times}

    def is_timed(self, drafts: int) -> bool:
        return len(self._times.get(drafts, ())) >= FEWEST_TIMES

    def estimates(self) -> np.ndarray:
        """Returns a step's cost for each number of drafts, from 0.

        A number that has not been timed gets a low guess, so it is tried if it might be the best.
        """
        hoped = 1 + HOPED_COST * np.arange(self._most + 1)
        if not (timed := sorted(filter(self.is_timed, self._times))):
            return hoped
        costs = np.zeros_like(hoped)  # so the step without drafts is always timed
        for drafts in timed:
            costs[drafts:] = statistics.median(self._times[drafts]) * hoped[drafts:] / hoped[drafts]
        return costs


class Decode(NamedTuple):
    """Describes a step that has no prompt rows, by all that is taken to decide its time."""

    costs: Costs  # those of its batch size
    drafts: int


class DraftPolicy:
    """Gives each step the number of drafts with which its sequences wait least for a token."""

    def __init__(self, capacity: Capacity, clock: Callable[[], float] = time.perf_counter) -> None:
        self._most, self._clock = capacity.drafts, clock
        self._adapts = capacity.adaptive_drafts and capacity.drafts > 0
        self._overall, self._by_sequence = Acceptance(), dict[Sequence, Acceptance]()
        self._by_batch_size = defaultdict[int, Costs](partial(Costs, capacity.drafts))
        self._last_steps = deque[Decode | None]([None, None], maxlen=2)
        self._last_time = 0.0

    def schedule(self, scheduler: Scheduler) -> tuple[list[list[Chunk]], float]:
        """Has `scheduler` plan the next step. Returns its chunks, and its `Batch.least_chance`."""
        if not self._adapts:
            return scheduler.schedule(self._most), 0.0
        decoding = [sequence for sequence in scheduler.running if sequence.decoding]
        self._by_sequence = {each: self._by_sequence.get(each) or Acceptance() for each in decoding}
        if not decoding:
            self._last_steps.append(None)
            return scheduler.schedule(0), 0.0
        self._time_last_step()
        costs = self._by_batch_size[round(2 * math.log2(len(decoding)))]  # two classes to an octave
        drafts, least_chance = self._choose(costs, self._rates(), scheduler.room_for_drafts())
        chunks = scheduler.schedule(drafts)
        rows = {len(chunk.tokens) - chunk.drafts for of_replica in chunks for chunk in of_replica}
        self._last_steps.append(Decode(costs, drafts) if rows == {1} else None)
        return chunks, least_chance

    def note_accepted(self, sequence: Sequence, verified: int, accepted: int) -> None:
        self._overall.add(verified, accepted)
        if own := self._by_sequence.get(sequence):
            own.add(verified, accepted)

    def _time_last_step(self) -> None:
        """Takes the time since the last plan as a step's cost.

        Steps overlap, so it may be that of either of the last two. It counts if they were alike.
        """
        before, self._last_time = self._last_time, self._clock()
        earlier, last = self._last_steps
        if last and last == earlier:
            last.costs.add(last.drafts, self._last_time - before)

    def _rates(self) -> np.ndarray:
        """Returns each decoding sequence's rate of acceptance, after fading it by a step."""
        self._overall.fade(ENGINE_FADE)
        for own in self._by_sequence.values():
            own.fade(SEQUENCE_FADE)
        overall = self._overall.rate(HOPED_RATE)
        return np.array([own.rate(overall) for own in self._by_sequence.values()])

    def _choose(self, costs: Costs, rates: np.ndarray, room: int) -> tuple[int, float]:
        """Returns the best number of drafts, and the chance below which one is not worth a row."""
        seconds, last = costs.estimates(), self._last_steps[-1]
        tokens_a_step = (rates[:, None] ** np.arange(self._most + 1)).cumsum(1)
        # The mean of times, not of speeds, so that the sequences which gain least count most.
        per_token = (seconds / tokens_a_step).mean(0)
        if last and last.costs is costs and last.drafts <= room and not costs.is_timed(last.drafts):
            return last.drafts, 0.0  # timing takes several steps in a row
        if not (drafts := int(per_token[: room + 1].argmin())):
            return 0, 0.0
        row_cost = VERIFYING_SHARE * (seconds[drafts] - seconds[0]) / drafts
        return drafts, float(row_cost / per_token[drafts])
