"""One data replica's slots, pages and prefix cache, and the tokens that its steps compute."""

from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from dsv4_jax.cache.keys import Match
from dsv4_jax.cache.pages import PAGE_TOKENS, pages_for
from dsv4_jax.scheduler.allocator import Allocator
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.fairness import Rotation, by_caller
from dsv4_jax.scheduler.prefix_cache import PrefixCache
from dsv4_jax.scheduler.sequence import LAST_SAMPLED, Chunk, Hit, NewPage, Sequence
from dsv4_jax.tiers import Tiers

# Each page of a hit costs the host time. Beside other callers, one admits no more in a step.
SHARED_PAGES = 512


class Blocked(NamedTuple):
    """A caller's next sequence, which lacks pages."""

    pages: int  # that it needs
    elders: frozenset[Sequence]  # those that were running when it first lacked them


class Replica:
    """A step has every decode, and then prompts: callers in rotation, and each one's oldest first.

    When pages run out, a sequence gives up its own, and resumes later from what is still cached.
    The oldest never does, so all finish.
    """

    def __init__(self, capacity: Capacity, window: int, tiers: Tiers) -> None:
        self._drafts = capacity.drafts
        # Past a chunk: its drafts, those of the step in flight, and the drafter's own rows.
        self._slack = 2 * capacity.drafts + capacity.lookahead
        self.slots = Allocator(capacity.slots)
        self.entry_pages = Allocator(capacity.entry_pages, capacity.shards)
        self.window_pages = Allocator(capacity.window_pages)
        self.prefixes = PrefixCache(self.entry_pages, self.window_pages, window, tiers, capacity)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.finishing: set[Sequence] = set()  # wholly planned: they have pages, but no slot
        self.preemptions = 0
        self._rotation = Rotation()
        self._blocked: dict[Hashable, Blocked] = {}  # by caller, the longest blocked first

    @property
    def full(self) -> bool:
        return len(self.waiting) >= self.slots.free

    @property
    def load(self) -> int:
        """In tokens."""
        return sum(sequence.length for sequence in (*self.running, *self.waiting))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, wherever it stands."""
        if sequence.entry_pages:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
            self.prefixes.stop_waiting(sequence)
            self._blocked.pop(sequence.caller, None)

    def withdraw(self, sequence: Sequence) -> None:
        """Takes away a sequence's slot, or its claim on one. It must sit out the next step."""
        self.preemptions += sequence.slot is not None
        self.remove(sequence)

    def schedule(self, budget: int) -> list[Chunk]:
        """Plans the next step. The chunks of the step before last must have been committed."""
        resting = self._share_pages() if self._blocked else set()
        chunks: list[Chunk] = []
        rotating: list[Sequence] = []
        # Where decodes alone could fill the step, callers take turns at those too. Each still has
        # one decode in every step, if that leaves any row.
        tight = len(self.running) * (1 + self._drafts) >= budget
        callers = by_caller((*self.running, *self.waiting)).keys() if tight else set[Hashable]()
        tight = len(callers) > 1
        owed = set(callers) if len(callers) * (1 + self._drafts) < budget else set()
        crowded, index = False, 0
        while index < len(self.running):
            sequence = self.running[index]
            takes_turns = tight and sequence.caller not in owed
            if sequence.masked and sequence.awaits_mask:
                pass
            elif takes_turns or not budget or sequence.rows - sequence.planned > 1:
                rotating.append(sequence)
            elif self._fits(sequence, 1):
                chunks.append(self._advance(sequence, 1, spare=budget - 1))
                budget -= len(chunks[-1].tokens)
                owed.discard(sequence.caller)
            else:
                crowded = True
                if not self.finishing:  # or else pages are about to come back
                    self.preempt(self._victim(self.running[index:]))
                    continue
            index += 1
        if rotating or self.waiting:
            waiting = (each for each in self.waiting if each.caller not in resting)
            self._rotate(chunks, budget, rotating, waiting, crowded)
        for chunk in chunks:
            self._leave_if_planned(chunk.sequence)
        return chunks

    def commit(self, sequence: Sequence, rows: int) -> None:
        """Its next `rows` have come back sound. Publishes its pages, and lets go of old windows."""
        if not sequence.entry_pages:  # preempted since
            return
        before = sequence.committed // PAGE_TOKENS
        sequence.committed += rows
        if (after := sequence.committed // PAGE_TOKENS) > before:
            self.prefixes.publish(sequence, range(before, after))
            kept = self.prefixes.snapshot_places(after).start
            behind = [place for place in sequence.window_pages if place < kept]
            self.window_pages.release(map(sequence.window_pages.pop, behind))

    def accept_draft(self, sequence: Sequence) -> None:
        """Commits a row that was not counted on, and so moves every planned one further on."""
        if sequence.entry_pages:
            sequence.planned += 1
            self.commit(sequence, 1)
            self._leave_if_planned(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """From outside `schedule`, only a sequence that has a token in flight."""
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _rotate(
        self,
        chunks: list[Chunk],
        budget: int,
        running: list[Sequence],
        waiting: Iterable[Sequence],
        crowded: bool,
    ) -> None:
        """Adds to `chunks` up to `budget` rows, of one caller after another."""
        started, queued, stalled = by_caller(running), by_caller(waiting), False
        for caller in self._rotation.order((*started, *queued)):
            before = budget
            for sequence in started.get(caller, ()):
                if not (count := min(budget, sequence.rows - sequence.planned)):
                    break
                if self._fits(sequence, count):
                    chunks.append(self._advance(sequence, count, spare=budget - count))
                    budget -= len(chunks[-1].tokens)
                else:
                    crowded = stalled = True
            if budget and caller in queued:
                if crowded:
                    self._block(queued[caller][0])
                else:
                    chunks += (admitted := self._admit(queued[caller], budget, running))
                    budget -= sum(len(chunk.tokens) for chunk in admitted)
            if budget < before:
                self._rotation.note_served(caller)
            if not budget:
                break
        if stalled and not chunks and not self.finishing:  # no page would ever come back
            self.preempt(self._victim(self.running))

    def _admit(self, queue: list[Sequence], budget: int, begun: list[Sequence]) -> list[Chunk]:
        """Starts one caller's sequences, in order. `begun` are the prompts under way.

        Later ones may pass one that waits for its prefix or its mask, but leave room for it.
        """
        chunks, reserved, shared = [], list[int](), 0
        for sequence in queue:
            # Resuming needs every token on the host.
            if not budget or sequence.in_flight or len(reserved) >= max(1, self.entry_pages.free):
                break
            if shared > SHARED_PAGES and any(it.caller != sequence.caller for it in self.running):
                break
            if not self._may_pass_blocked(sequence):
                self._block(sequence)
                break
            if sequence.awaits_mask or (match := self.prefixes.match(sequence)) is None:
                reserved += range(pages_for(sequence.rows))
                continue
            count = min(budget, rows := sequence.rows - match.pages * PAGE_TOKENS)
            # Two prompts that each take several steps must not count on the same pages.
            promised = (at for each in begun if count < rows for at in self._lacks(each, each.rows))
            if not self._has_room(sequence, match, count, [*reserved, *promised]):
                self._block(sequence)
                break
            self._blocked.pop(sequence.caller, None)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.slot = self.slots.take()
            hit = self.prefixes.attach(sequence, match, self.waiting)
            chunks.append(self._advance(sequence, count, admitted=hit))
            budget, shared = budget - count, shared + match.pages
        return chunks

    def _block(self, sequence: Sequence) -> None:
        earlier = self._blocked.get(sequence.caller)
        elders = earlier.elders if earlier else frozenset(self.running)
        self._blocked[sequence.caller] = Blocked(self._needs(sequence), elders)

    def _may_pass_blocked(self, sequence: Sequence) -> bool:
        """Others pass the longest blocked caller only while it will fit once its elders end."""
        caller, blocked = next(iter(self._blocked.items()), (None, None))
        if not blocked or caller == sequence.caller:
            return True
        if self._needs(sequence) > self.entry_pages.free:
            return False
        passing = (each for each in (*self.running, sequence) if each not in blocked.elders)
        return sum(map(self._needs, passing)) + blocked.pages <= self.entry_pages.size

    def _share_pages(self) -> set[Hashable]:
        """Preempts, for a blocked caller, those that would still have more pages than it.

        Returns the callers that lost a sequence, and so start none in this step.
        """
        groups, losers = by_caller(self.running), set[Hashable]()
        if len(groups) == len(self.running):  # none loses its only sequence
            return losers
        held = {caller: sum(map(self._needs, group)) for caller, group in groups.items()}
        wanted = {caller: held.get(caller, 0) + it.pages for caller, it in self._blocked.items()}
        needy = min(wanted, key=wanted.__getitem__)
        while not self.entry_pages.has_room(range(self._blocked[needy].pages)):
            rich = [each for each in groups if len(groups[each]) > 1 and held[each] > wanted[needy]]
            if not rich:
                break
            victim = groups[max(rich, key=held.__getitem__)].pop()
            held[victim.caller] -= self._needs(victim)
            losers.add(victim.caller)
            self._blocked.pop(victim.caller, None)
            self.preempt(victim)
        return losers

    def _victim(self, candidates: list[Sequence]) -> Sequence:
        """Returns the newest of the caller with most pages, if it runs several; or the newest."""
        groups = by_caller(self.running).items()
        held = {caller: sum(map(self._needs, group)) for caller, group in groups if len(group) > 1}
        return max(reversed(candidates), key=lambda each: held.get(each.caller, 0))

    def _fits(self, sequence: Sequence, count: int) -> bool:
        new = self._lacks(sequence, sequence.planned + count)
        return not new or (self.entry_pages.has_room(new) and self.window_pages.has_room(new))

    def _has_room(self, sequence: Sequence, match: Match, count: int, reserved: list[int]) -> bool:
        # Starting what cannot be prefilled to its end would only lead to its preemption.
        new = range(match.pages, self._needs(sequence))
        entries = [*self.prefixes.idle_places(match), *new, *reserved]
        first = self._pages(sequence, match.pages * PAGE_TOKENS + count) - match.pages
        windows = len(self.prefixes.snapshot_places(match.pages)) + first
        return self.entry_pages.has_room(entries) and windows <= self.window_pages.free

    def _needs(self, sequence: Sequence) -> int:
        """Returns the pages for all the tokens that it has so far."""
        return self._pages(sequence, sequence.rows)

    def _lacks(self, sequence: Sequence, end: int) -> range:
        """Returns the places in its table that need a page before a chunk up to `end`."""
        return range(len(sequence.entry_pages), self._pages(sequence, end))

    def _pages(self, sequence: Sequence, end: int) -> int:
        """Those that a chunk up to `end` may write, if every draft is accepted."""
        return pages_for(min(end + self._slack, sequence.max_length - 1))

    def _advance(
        self, sequence: Sequence, count: int, *, spare: int = 0, admitted: Hit | None = None
    ) -> Chunk:
        """`count` rows, and then as many drafts as there are and `spare` rows allow."""
        assert sequence.slot is not None
        start, end = sequence.planned, sequence.planned + count
        new_pages = [
            NewPage(place, self.entry_pages.take(place), self.window_pages.take())
            for place in self._lacks(sequence, end)
        ]
        for page in new_pages:
            sequence.entry_pages.append(page.entries)
            sequence.window_pages[page.place] = page.window
        known = start < sequence.prompt_length + len(sequence.output)
        tokens: list[int] = sequence.tokens[start:end] if known else [LAST_SAMPLED]
        drafts = min(self._drafts * sequence.has_drafts, spare, sequence.max_length - 1 - end)
        tokens += range(LAST_SAMPLED - 1, LAST_SAMPLED - 1 - drafts, -1)
        samples = end == sequence.length
        # A mask is for one token, and the host would need the drafts to make more.
        sequence.has_drafts = samples and not sequence.masked
        scored = range(sequence.unscored.start, min(end, sequence.unscored.stop))
        sequence.unscored = sequence.unscored[len(scored) :]
        sequence.planned = end
        sequence.in_flight += samples
        floor = max((gap.stop for gap in sequence.skips if gap.start <= start), default=0)
        rows = sequence, sequence.slot, start, tokens
        return Chunk(*rows, new_pages, admitted, samples, scored, drafts, floor)

    def _leave_if_planned(self, sequence: Sequence) -> None:
        if sequence.planned >= sequence.max_length - 1:
            self._vacate_slot(sequence)
            self.finishing.add(sequence)

    def _vacate_slot(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self.running.remove(sequence)
            self.slots.release([sequence.slot])
            sequence.slot = None

    def _release(self, sequence: Sequence) -> None:
        self._vacate_slot(sequence)
        self.finishing.discard(sequence)
        self.prefixes.detach(sequence)
        # Last page first, so that eviction shortens a prefix and does not behead it.
        self.entry_pages.release(reversed(sequence.entry_pages))
        self.window_pages.release(sequence.window_pages.values())
        sequence.entry_pages, sequence.window_pages, sequence.skips = [], {}, []
        sequence.planned, sequence.committed, sequence.has_drafts = 0, 0, False
