"""One data replica's slots, pages and prefix cache, and the tokens that its steps compute."""

from collections import deque

from dsv4_jax.cache.keys import Match
from dsv4_jax.cache.pools import PAGE_TOKENS
from dsv4_jax.engine.capacity import Capacity
from dsv4_jax.engine.pages import Allocator, pages_for
from dsv4_jax.engine.prefix import PrefixCache
from dsv4_jax.engine.sequence import LAST_SAMPLED, Chunk, Hit, NewPage, Sequence
from dsv4_jax.engine.tiers import Tiers


class Replica:
    """First come, first served. When pages run out, the newest sequence gives up its own.

    It resumes later from what is still cached. The oldest never loses a page, so all finish.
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

    def schedule(self, budget: int) -> list[Chunk]:
        """The chunks of the next step. Those of the step before last must have been committed."""
        chunks: list[Chunk] = []
        crowded, turn = False, 0
        while budget and turn < len(self.running):
            sequence = self.running[turn]
            if sequence.awaits_mask:
                turn += 1
                continue
            count = min(budget, sequence.rows - sequence.planned)
            new = range(len(sequence.entry_pages), self._pages(sequence, sequence.planned + count))
            fits = not new or (self.entry_pages.has_room(new) and self.window_pages.has_room(new))
            crowded |= not fits
            if fits:
                chunks.append(self._advance(sequence, count, spare=budget - count))
                budget -= len(chunks[-1].tokens)
            elif not self.finishing:  # or else pages are about to come back
                self.preempt(self.running[-1])
                continue
            turn += 1
        if not crowded:
            chunks += self._admit(budget)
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
            self.window_pages.give_back(map(sequence.window_pages.pop, behind))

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

    def _admit(self, budget: int) -> list[Chunk]:
        """Later sequences may pass one that waits for its prefix, but leave room for it."""
        chunks, passed, reserved = [], list[Sequence](), list[int]()
        while budget and self.waiting and len(passed) < self.slots.free:
            sequence = self.waiting[0]
            # Resuming needs every token on the host.
            if sequence.in_flight or (passed and len(reserved) >= self.entry_pages.free):
                break
            if (match := self.prefixes.match(sequence)) is None:
                passed.append(self.waiting.popleft())
                reserved += range(pages_for(sequence.rows))
                continue
            count = min(budget, sequence.rows - match.pages * PAGE_TOKENS)
            if not self._has_room(sequence, match, count, reserved):
                break
            self.running.append(self.waiting.popleft())
            sequence.slot = self.slots.take()
            hit = self.prefixes.attach(sequence, match, self.waiting)
            chunks.append(self._advance(sequence, count, admitted=hit))
            budget -= count
        self.waiting.extendleft(reversed(passed))
        return chunks

    def _has_room(self, sequence: Sequence, match: Match, count: int, reserved: list[int]) -> bool:
        # Starting what cannot be prefilled to its end would only lead to its preemption.
        new = range(match.pages, self._pages(sequence, sequence.rows))
        entries = [*self.prefixes.idle_places(match), *new, *reserved]
        first = self._pages(sequence, match.pages * PAGE_TOKENS + count) - match.pages
        windows = len(self.prefixes.snapshot_places(match.pages)) + first
        return self.entry_pages.has_room(entries) and windows <= self.window_pages.free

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
            for place in range(len(sequence.entry_pages), self._pages(sequence, end))
        ]
        for page in new_pages:
            sequence.entry_pages.append(page.entries)
            sequence.window_pages[page.place] = page.window
        tokens = sequence.tokens[start:end] or [LAST_SAMPLED]
        drafts = min(self._drafts * sequence.has_drafts, spare, sequence.max_length - 1 - end)
        tokens += range(LAST_SAMPLED - 1, LAST_SAMPLED - 1 - drafts, -1)
        samples = end == sequence.length
        # A grammar's mask is for one token, and the host would need the drafts to make more.
        sequence.has_drafts = samples and not sequence.guide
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
            self.slots.give_back([sequence.slot])
            sequence.slot = None

    def _release(self, sequence: Sequence) -> None:
        self._vacate_slot(sequence)
        self.finishing.discard(sequence)
        self.prefixes.detach(sequence)
        # Last page first, so that eviction shortens a prefix and does not behead it.
        self.entry_pages.give_back(reversed(sequence.entry_pages))
        self.window_pages.give_back(sequence.window_pages.values())
        sequence.entry_pages, sequence.window_pages, sequence.skips = [], {}, []
        sequence.planned, sequence.committed, sequence.has_drafts = 0, 0, False
