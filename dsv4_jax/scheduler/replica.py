"""Schedules one data replica: admits and preempts sequences, and cuts them into a step's chunks."""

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

# Each page of a cache hit costs the host time. So while other callers run, a caller's admissions in
# a step stop once their hits exceed this many pages.
MAX_HIT_PAGES_PER_STEP = 512


class Blocked(NamedTuple):
    """Records that a caller's next sequence cannot start for lack of pages."""

    shards: range  # the context shard of each page that the sequence needs
    running_before: frozenset[Sequence]  # what was running when the caller was first blocked


class Replica:
    """Owns one data replica's slots, pages and prefix cache, and plans its steps.

    A step takes every decode first, and then prompts. Callers take turns at the prompt rows, and
    each caller's oldest prompt goes first.

    When pages run out, a sequence is preempted: it releases its pages, and resumes later from what
    is still cached. The oldest is never preempted, so all finish.
    """

    def __init__(self, capacity: Capacity, window: int, tiers: Tiers) -> None:
        self._drafts = 0  # for each decode of the step that is being planned
        # A step may write this many positions past a chunk's end: the chunk's drafts, those of the
        # step in flight, and the draft head's lookahead.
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
        """Returns whether the waiting sequences already claim every free slot."""
        return len(self.waiting) >= self.slots.free

    @property
    def load(self) -> int:
        """Returns the total tokens of the running and waiting sequences."""
        return sum(sequence.length for sequence in (*self.running, *self.waiting))

    def remove(self, sequence: Sequence) -> None:
        """Removes a sequence, whether it is waiting, running or finishing."""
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

    def schedule(self, budget: int, drafts: int) -> list[Chunk]:
        """Plans the next step, of at most `budget` rows, with up to `drafts` drafts for a decode.

        The chunks of the step before last must have been committed.
        """
        self._drafts = drafts
        preempted_callers = self._rebalance_pages() if self._blocked else set()
        chunks: list[Chunk] = []
        rotating: list[Sequence] = []
        # Where decodes alone could fill the step, callers take turns at those too. Each still has
        # one decode in every step, if that leaves any row.
        contended = len(self.running) * (1 + drafts) >= budget
        callers = by_caller((*self.running, *self.waiting)).keys() if contended else set[Hashable]()
        contended = len(callers) > 1
        owed_a_decode = set(callers) if len(callers) * (1 + drafts) < budget else set()
        out_of_pages, index = False, 0
        while index < len(self.running):
            sequence = self.running[index]
            takes_turns = contended and sequence.caller not in owed_a_decode
            if sequence.awaits_mask:
                pass
            elif takes_turns or not budget or sequence.rows - sequence.planned > 1:
                rotating.append(sequence)
            elif self._fits(sequence, 1):
                chunks.append(self._advance(sequence, 1, spare=budget - 1))
                budget -= len(chunks[-1].tokens)
                owed_a_decode.discard(sequence.caller)
            else:
                out_of_pages = True
                if not self.finishing:  # a finishing sequence is about to release pages
                    self.preempt(self._victim(self.running[index:]))
                    continue
            index += 1
        if rotating or self.waiting:
            waiting = (other for other in self.waiting if other.caller not in preempted_callers)
            self._schedule_in_turns(chunks, budget, rotating, waiting, out_of_pages)
        for chunk in chunks:
            self._leave_if_planned(chunk.sequence)
        return chunks

    def commit(self, sequence: Sequence, rows: int) -> None:
        """Records that a sequence's next `rows` rows have come back without a NaN.

        Caches the pages that they complete, and releases the window pages that it has moved past.
        """
        if not sequence.entry_pages:  # preempted since
            return
        before = sequence.committed // PAGE_TOKENS
        sequence.committed += rows
        if (after := sequence.committed // PAGE_TOKENS) > before:
            self.prefixes.publish(sequence, range(before, after))
            window_start = self.prefixes.snapshot_page_indices(after).start
            expired = [index for index in sequence.window_pages if index < window_start]
            self.window_pages.release(map(sequence.window_pages.pop, expired))

    def accept_draft(self, sequence: Sequence) -> None:
        """Commits an accepted draft's row, which shifts every planned row on by one position."""
        if sequence.entry_pages:
            sequence.planned += 1
            self.commit(sequence, 1)
            self._leave_if_planned(sequence)

    def await_mask(self, sequence: Sequence) -> None:
        """Takes back the held rows of a sequence's chunk in the newest step, as its mask is late.

        It sits out steps until `awaits_mask` is cleared, and then computes that row again.
        """
        sequence.awaits_mask, sequence.decoding = True, False
        sequence.in_flight -= 1
        if sequence in self.finishing:  # it has left its slot already
            self.preempt(sequence)
        elif sequence.entry_pages:
            sequence.planned -= 1

    def preempt(self, sequence: Sequence) -> None:
        """Releases a sequence's slot and pages, and puts it at the front of the waiting queue.

        Outside `schedule`, call it only for a sequence that awaits a token or a mask.
        """
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _schedule_in_turns(
        self,
        chunks: list[Chunk],
        budget: int,
        running: list[Sequence],
        waiting: Iterable[Sequence],
        out_of_pages: bool,
    ) -> None:
        """Adds up to `budget` rows to `chunks`, serving one caller after another.

        `out_of_pages` says that a running sequence lacks pages, in which case none is admitted.
        """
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
                    out_of_pages = stalled = True
            if budget and caller in queued:
                if out_of_pages:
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

    def _admit(self, queue: list[Sequence], budget: int, prefilling: list[Sequence]) -> list[Chunk]:
        """Admits one caller's waiting sequences in order, and returns their first chunks.

        A sequence may overtake one that waits for its prefix or its mask, but must leave pages for
        it. `prefilling` are the running sequences whose prompts are under way.
        """
        chunks, reserved, hit_pages = [], list[int](), 0
        for sequence in queue:
            # A preempted sequence can resume only once all its tokens have reached the host.
            if not budget or sequence.in_flight or len(reserved) >= max(1, self.entry_pages.free):
                break
            other_callers = (other.caller != sequence.caller for other in self.running)
            if hit_pages > MAX_HIT_PAGES_PER_STEP and any(other_callers):
                break
            sequence.first_shard = self._first_shard(sequence)
            if not self._may_pass_blocked(sequence):
                self._block(sequence)
                break
            if sequence.awaits_mask or (match := self.prefixes.match(sequence)) is None:
                reserved += sequence.shards_of(range(pages_for(sequence.rows)))
                continue
            count = min(budget, rows := sequence.rows - match.pages * PAGE_TOKENS)
            # Two prompts that each take several steps must not count on the same pages.
            rivals = prefilling if count < rows else []
            missing = (other.shards_of(self._missing_pages(other, other.rows)) for other in rivals)
            promised = [shard for shards in missing for shard in shards]
            if not self._can_admit(sequence, match, count, reserved + promised):
                self._block(sequence)
                break
            self._blocked.pop(sequence.caller, None)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.slot = self.slots.allocate()
            hit = self.prefixes.attach(sequence, match, self.waiting)
            chunks.append(self._advance(sequence, count, admitted=hit))
            budget, hit_pages = budget - count, hit_pages + match.pages
        return chunks

    def _first_shard(self, sequence: Sequence) -> int:
        """Chooses the context shard on which the pages of a waiting sequence would start."""
        pages = self._pages_needed(sequence), pages_for(sequence.max_length - 1)
        return self.entry_pages.first_shard(*pages, self.prefixes.first_shard(sequence))

    def _block(self, sequence: Sequence) -> None:
        earlier = self._blocked.get(sequence.caller)
        running_before = earlier.running_before if earlier else frozenset(self.running)
        shards = sequence.shards_of(range(self._pages_needed(sequence)))
        self._blocked[sequence.caller] = Blocked(shards, running_before)

    def _may_pass_blocked(self, sequence: Sequence) -> bool:
        """Returns whether `sequence` may start ahead of the caller that has been blocked longest.

        It may only if that caller will still fit once the sequences that ran before it have ended.
        """
        caller, blocked = next(iter(self._blocked.items()), (None, None))
        if not blocked or caller == sequence.caller:
            return True
        if self._pages_needed(sequence) > self.entry_pages.free:
            return False
        passing = {*self.running, sequence} - blocked.running_before
        return self._pages_needed(*passing) + len(blocked.shards) <= self.entry_pages.size

    def _rebalance_pages(self) -> set[Hashable]:
        """Makes room for a blocked caller by preempting those with more pages than it would have.

        Returns the callers that lost a sequence, which may start none in this step.
        """
        groups, losers = by_caller(self.running), set[Hashable]()
        if len(groups) == len(self.running):  # no caller loses its only sequence
            return losers
        held = {caller: self._pages_needed(*group) for caller, group in groups.items()}
        wanted = {c: held.get(c, 0) + len(blocked.shards) for c, blocked in self._blocked.items()}
        needy = min(wanted, key=wanted.__getitem__)
        while not self.entry_pages.has_room(self._blocked[needy].shards):
            rich = [c for c in groups if len(groups[c]) > 1 and held[c] > wanted[needy]]
            if not rich:
                break
            victim = groups[max(rich, key=held.__getitem__)].pop()
            held[victim.caller] -= self._pages_needed(victim)
            losers.add(victim.caller)
            self._blocked.pop(victim.caller, None)
            self.preempt(victim)
        return losers

    def _victim(self, candidates: list[Sequence]) -> Sequence:
        """Returns the candidate to preempt.

        That is the newest of the caller with most pages, among callers that run several sequences,
        or else the newest of all.
        """
        groups = by_caller(self.running).items()
        held = {caller: self._pages_needed(*group) for caller, group in groups if len(group) > 1}
        return max(reversed(candidates), key=lambda sequence: held.get(sequence.caller, 0))

    def _fits(self, sequence: Sequence, count: int) -> bool:
        """Returns whether there are pages for the next `count` rows of a running sequence."""
        new = sequence.shards_of(self._missing_pages(sequence, sequence.planned + count))
        return not new or (self.entry_pages.has_room(new) and self.window_pages.has_room(new))

    def _can_admit(self, sequence: Sequence, match: Match, count: int, reserved: list[int]) -> bool:
        """Returns whether there are pages for the whole prompt's entries and one chunk's window."""
        # Starting what cannot be prefilled to its end would only lead to its preemption.
        new = sequence.shards_of(range(match.pages, self._pages_needed(sequence)))
        entries = [*self.prefixes.unheld_shards(sequence, match), *new, *reserved]
        chunk_pages = self._pages_up_to(sequence, match.pages * PAGE_TOKENS + count) - match.pages
        windows = len(self.prefixes.snapshot_page_indices(match.pages)) + chunk_pages
        return self.entry_pages.has_room(entries) and windows <= self.window_pages.free

    def _pages_needed(self, *sequences: Sequence) -> int:
        """Returns how many pages the sequences need for all the tokens that they have so far."""
        return sum(self._pages_up_to(sequence, sequence.rows) for sequence in sequences)

    def _missing_pages(self, sequence: Sequence, end: int) -> range:
        """Returns the page indices that need a page before a chunk up to `end` can run."""
        return range(len(sequence.entry_pages), self._pages_up_to(sequence, end))

    def _pages_up_to(self, sequence: Sequence, end: int) -> int:
        """Returns how many pages a chunk up to `end` may reach, if every draft is accepted."""
        return pages_for(min(end + self._slack, sequence.max_length - 1))

    def _advance(
        self, sequence: Sequence, count: int, *, spare: int = 0, admitted: Hit | None = None
    ) -> Chunk:
        """Plans a sequence's next `count` rows, allocates their pages, and returns the chunk.

        The sequence's drafts follow those rows, as far as `spare` further rows allow.
        """
        assert sequence.slot is not None
        start, end = sequence.planned, sequence.planned + count
        missing = self._missing_pages(sequence, end)
        new_pages = [
            NewPage(index, self.entry_pages.allocate(shard), self.window_pages.allocate())
            for index, shard in zip(missing, sequence.shards_of(missing), strict=True)
        ]
        for page in new_pages:
            sequence.entry_pages.append(page.entries)
            sequence.window_pages[page.page_index] = page.window
        on_host = start < sequence.prompt_length + len(sequence.output)
        tokens = list(sequence.tokens[start:end]) if on_host else [LAST_SAMPLED]
        drafts = min(self._drafts * sequence.decoding, spare, sequence.max_length - 1 - end)
        tokens += range(LAST_SAMPLED - 1, LAST_SAMPLED - 1 - drafts, -1)
        samples = end == sequence.length
        sequence.decoding, held = samples, samples and sequence.masked
        scored = range(sequence.unscored.start, min(end, sequence.unscored.stop))
        sequence.unscored = sequence.unscored[len(scored) :]
        sequence.planned = end
        sequence.in_flight += samples
        floor = max((gap.stop for gap in sequence.skips if gap.start <= start), default=0)
        rows = sequence, sequence.slot, start, tokens
        return Chunk(*rows, new_pages, admitted, samples, scored, drafts, floor, held)

    def _leave_if_planned(self, sequence: Sequence) -> None:
        """Frees the slot of a sequence whose last row has been planned."""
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
        # Release the last page first, so that eviction takes a cached prefix from its end.
        self.entry_pages.release(reversed(sequence.entry_pages))
        self.window_pages.release(sequence.window_pages.values())
        sequence.entry_pages, sequence.window_pages, sequence.skips = [], {}, []
        sequence.planned, sequence.committed, sequence.decoding = 0, 0, False
