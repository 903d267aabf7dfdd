"""The bank's definition on any device, and its kernels on a GPU, against a plain LRU cache."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dsv4_jax.checkpoint.expert_store import ExpertStore, abstract_bank
from dsv4_jax.parallel.layout import ONE_DEVICE
from pallas_kernels.formats.weights import Plain, Tiled
from pallas_kernels.synthetic import Synthetic
from tests.pallas_kernels.cases import needs_mosaic
from tests.pallas_kernels.family_cases import experts as experts_case

LAYERS = 3
# Experts, offloaded, and the words of an expert. The long one takes the copying kernel two rounds.
on_any_device = [(8, 3, 6), (8, 8, 6), (8, 1, 6)]
on_a_gpu = [(8, 3, 6), (8, 8, 7), (256, 60, 70_004), (384, 300, 512)]
each_bank = pytest.mark.parametrize(
    ("experts", "offloaded", "words", "pinned"),
    [(*sizes, False) for sizes in on_any_device]
    + [pytest.param(*sizes, True, marks=pytest.mark.gpu) for sizes in on_a_gpu],
)


def abstract(matrices):
    whole = jax.NamedSharding(ONE_DEVICE.mesh(jax.devices()[:1]), jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), matrices)


def random_matrices(experts, words):
    """The first has two arrays, as NVFP4 has."""
    draw = partial(np.random.default_rng(0).integers, 2**32, dtype=np.uint32)
    scales = draw(size=(LAYERS, experts, 4)).astype(np.float32)
    first = Tiled(draw(size=(LAYERS, experts, 1, 2, words)), 4, (64, 256), scales)
    return first, Plain(draw(size=(LAYERS, experts, 1, words)).astype(np.float32))


def filled(matrices, offloaded, pinned):
    store = ExpertStore(abstract(matrices), offloaded, pinned=pinned)
    with store.by_device() as devices:
        (held,) = devices.values()
        for matrix, layer in np.ndindex(2, len(held.expert_map)):
            piece = jax.tree.map(lambda x, layer=layer: x[layer, None], matrices[matrix])
            held.write(matrix, layer, 0, piece)
    return store


@partial(jax.jit, static_argnames="streamed", donate_argnames="bank")
def gather_each_layer(bank, chosen, streamed):
    """Returns the bank, and the weights in the slot of each of `chosen` [layers, choices]."""

    def gather(bank, layer):
        bank, slots = bank.gather(chosen[layer], layer)
        return bank, jax.tree.map(lambda x: x[0, slots[chosen[layer]]], bank.slots)

    bank = bank.start_streaming(range(LAYERS)) if streamed else bank
    bank, found = lax.scan(gather, bank, jnp.arange(LAYERS))
    return bank.stop_streaming(), found


class Lru:
    """One layer's cache, with the next victim first."""

    def __init__(self, resident):
        self.held, self.used = list(range(resident)), {}

    def misses(self, needed):
        return sorted(needed - set(self.held))

    def fetch(self, needed, time):
        victims = [each for each in self.held if each not in needed]
        for miss, victim in zip(self.misses(needed), victims, strict=False):
            self.held[self.held.index(victim)] = miss
        self.used |= dict.fromkeys(needed, time)
        self.held.sort(key=lambda each: (self.used.get(each, -1), each))


@each_bank
def test_needed_experts_arrive_the_oldest_leave_and_none_is_lost(experts, offloaded, words, pinned):
    matrices, rng = random_matrices(experts, words), np.random.default_rng(1)
    store, resident = filled(matrices, offloaded, pinned), experts - offloaded
    caches, hits, misses = [Lru(resident) for _ in range(LAYERS)], 0, 0
    for time in range(30):
        # From nothing but padding to more experts than the device has slots for.
        chosen = rng.integers(experts, size=(LAYERS, 2 * experts))
        chosen[:, rng.choice([0, 1, 2, 3, experts // 4, 2 * experts]) :] = -1
        streamed = time % 5 == 4
        store.bank, found = gather_each_layer(store.bank, chosen, streamed)
        layer, place = np.nonzero(chosen >= 0)
        for got, whole in zip(*map(jax.tree.leaves, (found, matrices)), strict=True):
            assert np.array_equal(np.asarray(got)[layer, place], whole[layer, chosen[layer, place]])
        for cache, own, locations in zip(
            caches, chosen, np.asarray(store.bank.expert_map), strict=True
        ):
            needed = set(own[own >= 0].tolist())
            misses += len(cache.misses(needed))
            hits += len(needed) - len(cache.misses(needed))
            if not streamed:
                cache.fetch(needed, time)
            assert np.flatnonzero(locations < resident).tolist() == sorted(cache.held)
    assert store.bank.counts.tolist() == [[hits, misses]]
    assert misses

    with store.by_device() as devices:
        (held,) = devices.values()
        for matrix, layer, expert in np.ndindex(2, LAYERS, experts):
            both = map(jax.tree.leaves, (held.read(matrix, layer, expert), matrices[matrix]))
            for got, whole in zip(*both, strict=True):
                assert np.array_equal(np.asarray(got)[0, 0], whole[layer, expert])


@each_bank
def test_a_layer_is_copied_in_order_and_the_bank_is_only_read(experts, offloaded, words, pinned):
    store = filled(matrices := random_matrices(experts, words), offloaded, pinned)
    store.bank, _ = gather_each_layer(store.bank, np.full((LAYERS, 1), experts - 1), False)
    copy_layer = jax.jit(type(store.bank).copy_layer)
    for layer in [*range(LAYERS)] * 2:  # the second round would see what the first had spoilt
        both = map(jax.tree.leaves, (copy_layer(store.bank, layer), matrices))
        assert all(np.array_equal(got[0], whole[layer]) for got, whole in zip(*both, strict=True))


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize("streamed", [False, True])
def test_the_bank_lowers_for_cuda(streamed):
    bank = abstract_bank(abstract(random_matrices(256, 8)), 60, pinned=True)
    traced = gather_each_layer.trace(bank, np.zeros((LAYERS, 48), np.int32), streamed)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("@dsv4_await_layer" in text, "@mosaic_gpu" in text) == (streamed, not streamed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bits", "power_scales", "tokens"),
    [(4, True, 5), (4, True, 600), (4, False, 5), (4, False, 40), (8, True, 40), (16, True, 5)],
)
def test_the_kernels_give_the_same_bits_from_slots(bits, power_scales, tokens):
    from pallas_kernels.experts.gpu import experts

    case = experts_case(bits, tokens, 512, 256, power_scales=power_scales)
    *rows, gate_up, down, layer = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    store = filled((gate_up, down), gate_up.shape[1] * 2 // 3, pinned=True)
    bank, slots = jax.jit(lambda bank: bank.gather(rows[1], layer))(store.bank)
    resident = experts(*rows, gate_up, down, layer, **case.options)
    assert np.abs(np.asarray(resident, np.float32)).max() > 0
    offloaded = experts(*rows, *bank.slots, 0, slots=slots, **case.options)
    np.testing.assert_array_equal(offloaded, resident)
