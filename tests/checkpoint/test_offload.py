"""Routed experts that are handed over in pieces are those that a plain load holds."""

import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint import dummy
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.expert_store import ExpertStore
from dsv4_jax.checkpoint.hashing import hash_experts
from dsv4_jax.checkpoint.loading import pieces
from dsv4_jax.checkpoint.loading.shards import by_device
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_update
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from tests.checkpoint.compare import bits, differing
from tests.checkpoint.synthetic import SMALL, random_tensors
from tests.checkpoint.test_loader import expanded_to
from tests.parallel.meshes import needs_eight

CONFIG = SMALL | {"num_hidden_layers": 2, "n_routed_experts": 10}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root, tensors = tmp_path_factory.mktemp("offload"), dict(random_tensors(CONFIG))
    write_checkpoint(root / "safetensors", CONFIG, tensors)
    write_checkpoint(root / "wide", CONFIG, expanded_to(np.float32, 1.003)(tensors))
    convert(open_checkpoint(root / "safetensors"), root / "converted")
    convert(open_checkpoint(root / "wide"), root / "rounded")
    opened = {
        name: open_checkpoint(root / name) for name in ("safetensors", "converted", "rounded")
    }
    return opened | {"dummy": open_checkpoint(root / "safetensors", load_format="dummy", seed=3)}


def assert_handed_over(checkpoint, layout=ONE_DEVICE):
    """Returns each piece's (matrix, first expert, experts), in the order in which they came."""
    devices = jax.devices()
    ffn_mesh = layout.ffn_side.mesh(devices[-layout.ffn :]) if layout.ffn else None
    where = jnp.bfloat16, layout, layout.mesh(devices[: layout.devices]), ffn_mesh
    whole, calls = checkpoint.load(*where), []
    held = by_device((whole.moe.gate_up, whole.moe.down))
    unseen = {(m, d, *at) for d in held for m in (0, 1) for at in np.ndindex(held[d][m].shape[:2])}

    def sink(matrix, device, layer, first, packed):
        assert threading.current_thread() is threading.main_thread()
        assert all(x.devices() == {device} for x in jax.tree.leaves(packed))
        count = packed.shape[1]
        at = slice(layer, layer + 1), slice(first, first + count)
        expected = jax.tree.map(lambda x: np.asarray(x)[at], held[device][matrix])
        assert not differing(bits(packed), bits(expected))
        unseen.difference_update((matrix, device, layer, first + n) for n in range(count))
        calls.append((matrix, first, count))

    rest = checkpoint.load(*where, offload=sink)
    assert not unseen
    without = whole.replace(moe=whole.moe.replace(gate_up=None, down=None))
    assert not differing(bits(rest), bits(without))
    return calls


@pytest.mark.parametrize(
    "layout", [ONE_DEVICE, pytest.param(Layout(data=2, tensor=2), marks=needs_eight)]
)
@pytest.mark.parametrize("source", ["safetensors", "converted", "rounded", "dummy"])
def test_every_source_hands_over_each_devices_experts(checkpoints, monkeypatch, source, layout):
    # Of gate_up in FP4, three experts to a piece, and the last piece overlaps the one before.
    monkeypatch.setattr(pieces, "PIECE_BYTES", 90_000)
    monkeypatch.setattr(dummy, "_BANK_PIECE_BYTES", 90_000)
    calls = assert_handed_over(checkpoints[source], layout)
    firsts = [first for _, first, _ in calls]
    assert firsts == sorted(firsts)
    assert firsts[-1] > 0
    assert len({(matrix, count) for matrix, _, count in calls}) == 2


@needs_eight
def test_ffn_devices_get_the_experts_and_even_small_stacks_come_by_layer(checkpoints):
    calls = assert_handed_over(checkpoints["safetensors"], Layout(ffn=2))
    assert [count for *_, count in calls] == [5] * 8


def test_a_draft_head_keeps_its_experts():
    options = {"hf_overrides": {"num_hidden_layers": 1}, "speculation": Speculation("mtp", None)}
    assert_handed_over(open_checkpoint("nano", **options))


def test_an_update_with_dummy_weights_reaches_the_bank(checkpoints):
    new, whole = checkpoints["dummy"], checkpoints["dummy"].load(jnp.bfloat16)
    matrices = whole.moe.gate_up, whole.moe.down
    experts = ExpertStore(matrices, offloaded=4, pinned=False)
    with experts.filling() as sink:
        old = replace(new, dummy_seed=4).load(jnp.bfloat16, offload=sink)
    params = stage_update(new, new.config, old, jnp.bfloat16, experts)(old)
    without = whole.replace(moe=whole.moe.replace(gate_up=None, down=None))
    assert not differing(bits(params), bits(without))
    with experts.by_device() as held:
        (bank,) = held.values()
        for matrix, expected in enumerate(matrices):
            assert not differing(bits(bank.hashes(matrix)), bits(hash_experts(expected)))
