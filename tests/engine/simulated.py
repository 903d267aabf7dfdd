"""A device made of NumPy arrays, whose rows are hashes of the prefix, so a wrong page shows."""

import dataclasses
from types import SimpleNamespace

import numpy as np

from dsv4_jax import SamplingParams
from dsv4_jax.cache.pages import PAGE_TOKENS, PAGED, Lifetime, pages_for, snapshot_pages
from dsv4_jax.engine.core import Engine
from dsv4_jax.runtime.device import ChunkResult, RowScore
from dsv4_jax.runtime.packing import pack_plan, pack_tables
from dsv4_jax.sampling.masks import free_mask
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.sequence import LAST_SAMPLED
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.tiers import Tier, Tiers

VOCABULARY, STOP, NO_PAGE = 1000, 7, 2**30
PAGE_INDEX, OFFSET = np.divmod(np.arange(2**20), PAGE_TOKENS)  # of each position


def hashes(tokens, state=0, weights=0):
    return [state := (state * 1_000_003 + token + 1 + weights) % 4_294_967_291 for token in tokens]


def plain_output(tokens, count, ignore_eos=True, weights=0):
    state, output = hashes(tokens, 0, weights)[-1], []
    while len(output) < count and (ignore_eos or STOP not in output):
        output.append(state % VOCABULARY)
        (state,) = hashes(output[-1:], state, weights)
    return output


def mask_after(output):
    """Allows every token, and has a hash of `output` in a further word."""
    return np.append(free_mask(VOCABULARY), np.uint32(hashes([0, *output])[-1]))


def capacity(slots=4, pages=6, step_tokens=64, window=128, snapshots=0, **changes):
    windows = slots * (snapshot_pages(window) + 2) + 2 * pages_for(step_tokens) + snapshots
    sizes = Capacity(pages * PAGE_TOKENS, False, slots, pages, windows, step_tokens, (step_tokens,))
    return dataclasses.replace(sizes, **changes)


class Mesh:
    """Implements as much of the `Device` protocol as an engine needs to run requests."""

    def __init__(self, sizes, window):
        config = SimpleNamespace(window=window, vocab_size=VOCABULARY, eos_token_ids=(STOP,))
        config.placeholder_ids = ()
        # Its second layer routes each row to one expert, whose number is made of the row's hash.
        config.layers = [SimpleNamespace(compression=None)] * 2
        config.mixtures = {1: SimpleNamespace(experts_per_token=1)}
        self.config, self.window = config, window
        self.page_bytes = dict.fromkeys(PAGED, 4 * PAGE_TOKENS)
        self.devices = [ReplicaDevice(sizes, window) for _ in range(sizes.replicas)]

    @property
    def rows(self):
        return sum(device.rows for device in self.devices)

    def stage_update(self, weights):
        """Its weights are one number, which every hash takes in."""
        self.staged = int(weights)

    def apply_update(self):
        for device in self.devices:
            device.weights = self.staged

    def drop_update(self):
        del self.staged

    def sleep(self, keeps_weights):
        for device in self.devices:
            device.pools, device.shapes = None, {of: x.shape for of, x in device.pools.items()}

    def wake_up(self, tag):
        for device in self.devices if tag == "kv_cache" else ():
            device.pools = {of: np.zeros(shape, np.uint32) for of, shape in device.shapes.items()}

    def check_health(self):
        pass

    def read_pages(self, replica, lifetime, pages):
        return self.devices[replica].pools[lifetime][pages].copy

    def write_pages(self, replica, lifetime, pages, words):
        self.devices[replica].pools[lifetime][pages] = words

    def launch(self, batch):
        devices = enumerate(self.devices)
        results = [result for replica, device in devices for result in device.step(batch, replica)]
        return self.launched(batch, results)

    def launched(self, batch, results):
        return SimpleNamespace(
            batch=batch,
            results=lambda: results,
            expert_counts=lambda: [0, 0],
            is_done=lambda: True,
            drafts=lambda chunk: self.devices[chunk.sequence.replica].drafts(chunk),
        )

    def sample_held(self, launched):
        batch, results = launched.batch, []
        for (replica, _, chunk, inputs), result in zip(
            batch.spans(), launched.results(), strict=True
        ):
            ready, device = chunk.held and inputs.masks, self.devices[replica]
            results.append(device.sample_held(result, inputs.masks) if ready else result)
        return self.launched(batch, results)


class ReplicaDevice:
    """One replica."""

    def __init__(self, sizes, window):
        self.window, self.sizes, self.weights = window, sizes, 0
        self.script = lambda length: hashes([length] * 3)[-1] % (sizes.drafts + 1)
        counts = zip(PAGED, (sizes.entry_pages, sizes.window_pages), strict=True)
        self.pools = {of: np.zeros((count, PAGE_TOKENS), np.uint32) for of, count in counts}
        self.tables = np.zeros((sizes.slots, 2, sizes.table_width), int)
        self.lengths, self.last, self.rows = {}, {}, 0

    def step(self, batch, replica):
        pack_plan(batch, replica, self.sizes, VOCABULARY)
        chunks = batch.chunks[replica]
        for chunk in chunks:
            if chunk.admitted:
                self.tables[chunk.slot] = pack_tables(chunk.admitted, self.sizes)
                self.tables[chunk.slot, :, len(chunk.admitted.entry_pages) :] = NO_PAGE
                self.lengths[chunk.slot], self.last[chunk.slot] = chunk.start, []
            for index, *pages in chunk.new_pages:
                self.tables[chunk.slot, :, index] = pages
        for chunk in chunks:
            if chunk.drafts:
                self.last[chunk.slot][1:] = self._draft(chunk.sequence, chunk.slot)
        states = [self._write(chunk) for chunk in chunks]
        self.states = dict(zip((chunk.slot for chunk in chunks), states, strict=True))
        parts = (chunk.before_sampling() if chunk.held else chunk for chunk in chunks)
        results = zip(chunks, map(self._read, parts, states), strict=True)
        return [result._replace(chunk=chunk) for chunk, result in results]

    def drafts(self, chunk):
        return self.last[chunk.slot][1 : 1 + chunk.drafts] if chunk.drafts else []

    def sample_held(self, result, masks):
        """A mask bans nothing here, but must be `mask_after` the output before its token."""
        chunk, sequence = result.chunk, result.chunk.sequence
        rows = chunk.for_sampling(min(chunk.drafts, len(masks) - 1))
        states = self.states[chunk.slot][chunk.sampled_rows.start :][: len(rows.tokens)]
        tokens = self._read(rows, states).tokens
        for depth in range(len(tokens)):
            assert (masks[depth] == mask_after(sequence.output + tokens[:depth])).all()
        return result._replace(tokens=tokens, scores=[None] * len(tokens))

    def _places(self, slot, lifetime, start, end):
        positions = slice(max(0, start), max(0, end))
        return self.tables[slot, PAGED.index(lifetime)][PAGE_INDEX[positions]], OFFSET[positions]

    def _write(self, chunk):
        slot, start = chunk.slot, self.lengths[chunk.slot]
        assert chunk.start <= start <= chunk.start + self.sizes.drafts
        before = self.pools[Lifetime.WINDOW][self._places(slot, Lifetime.WINDOW, start - 1, start)]
        tokens = [self.last[slot][LAST_SAMPLED - x] if x < 0 else x for x in chunk.tokens]
        kept = tokens[: chunk.sequence.max_length - 1 - start]
        states = hashes(kept, int(before.sum()), self.weights)
        for lifetime, pool in self.pools.items():
            pool[self._places(slot, lifetime, start, start + len(states))] = states
        self.rows += len(tokens)
        return states

    def _read(self, chunk, states):
        sequence, slot, start = chunk.sequence, chunk.slot, self.lengths[chunk.slot]
        if getattr(sequence, "weights", None) != (weights := self.weights):
            known, sequence.weights = list(sequence.tokens), weights
            rest = plain_output(known, sequence.max_length - len(known), weights=weights)
            sequence.truth = known + rest
            sequence.expected = np.array(hashes(sequence.truth, 0, weights))
        sure = len(chunk.tokens) - chunk.drafts
        tokens = [state % VOCABULARY for state in states[sure - 1 :] if chunk.samples]
        misses = (i for i in range(1, len(tokens)) if tokens[i - 1] != self.last[slot][i])
        tokens = tokens[: next(misses, None)]
        end = self.lengths[slot] = start + len(states[: sure + max(0, len(tokens) - 1)])
        for lifetime, first in zip(PAGED, (0, max(0, start + 1 - self.window)), strict=True):
            rows = self.pools[lifetime][self._places(slot, lifetime, first, end)]
            assert (rows == sequence.expected[first:end]).all()
        if tokens:
            self.last[slot] = [tokens[-1]]
        scores = [RowScore(states[at - start], 1, [], [], None) for at in chunk.scored]
        experts = np.array(states)[:, None] % 2**16 if any(self.sizes.returned) else None
        return ChunkResult(chunk, tokens, scores, [None] * len(tokens), experts)

    def _draft(self, sequence, slot):
        """As many true drafts as the script says, then false ones. It also spoils rows ahead."""
        length = self.lengths[slot]
        ahead = min(length + self.sizes.lookahead, sequence.max_length - 1)
        self.pools[Lifetime.WINDOW][self._places(slot, Lifetime.WINDOW, length, ahead)] = 0
        truth, true = sequence.truth[length + 1 :] + [0] * self.sizes.drafts, self.script(length)
        return [(truth[i] + (i >= true)) % VOCABULARY for i in range(self.sizes.drafts)]


def simulated(*stores, window=128, **sizes):
    sizes = capacity(window=window, **sizes)
    device = Mesh(sizes, window)
    return Engine(device, sizes, Tiers([Tier(store) for store in stores], device), None, seed=0)


def submit(engine, tokens, outputs=1, *, salt=None, **options):
    params = SamplingParams(**{"max_tokens": outputs, "ignore_eos": True} | options)
    return engine.prepare(Prompt(list(tokens), salt=salt), params)


def first_batch(**sizes):
    """The first step of a short prompt."""
    engine = simulated(**sizes)
    engine.add(submit(engine, range(5)))
    return engine._schedule()


def plan_with(batch, sizes, **changes):
    """Packs the one chunk of `batch`, after `changes` to it."""
    ((chunk,),) = batch.chunks
    return pack_plan(batch._replace(chunks=[[chunk._replace(**changes)]]), 0, sizes, VOCABULARY)


def cached(engine, *prompts, outputs=1, **options):
    """Runs `prompts` together, checks their outputs, and returns how much of each was cached."""
    requests = [submit(engine, tokens, outputs, **options) for tokens in prompts]
    list(engine.run(requests))
    for request, tokens in zip(requests, prompts, strict=True):
        assert request.output().outputs[0].token_ids == plain_output(tokens, outputs)
    return [request.output().num_cached_tokens for request in requests]
