import math
import os
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.model.model import Model
from dsv4_jax.runtime import jax_setup
from dsv4_jax.runtime.fit.capacity import ACCELERATOR, CPU, choose_buckets, plan_capacity
from dsv4_jax.runtime.fit.scratch import scratch_bytes
from dsv4_jax.step.state import blank_state
from pallas_kernels.ops import Ops

GIB = 2**30
FLASH = Model(open_checkpoint("deepseek-v4-flash", load_format="dummy").config, jnp.bfloat16, Ops())


def plan(free_bytes, **keywords):
    return plan_capacity(Settings(**keywords), FLASH, free_bytes)


def pool_bytes(capacity):
    pools = jax.eval_shape(lambda: blank_state(FLASH, capacity=capacity)).pools
    return sum(math.prod(pool.shape) * pool.dtype.itemsize for pool in pools.values())


@pytest.mark.parametrize("defaults", [ACCELERATOR, CPU])
@pytest.mark.parametrize("step_tokens", [1, 8, 9, 100, 1025, 8192, 1_000_000])
def test_at_most_eight_buckets_cover_any_step(defaults, step_tokens):
    buckets = choose_buckets(step_tokens, defaults.slots, defaults)
    assert len(buckets) <= 8
    assert list(buckets) == sorted(set(buckets))
    assert all(bucket % 8 == 0 for bucket in buckets)
    assert buckets[0] == defaults.smallest_bucket
    assert 0 <= buckets[-1] - step_tokens < defaults.smallest_bucket


@pytest.mark.parametrize("slots", [16, 64, 256, 512])
def test_a_full_batch_of_decodes_has_a_bucket_of_its_own(slots):
    assert slots in choose_buckets(8192, slots, ACCELERATOR)


@pytest.mark.parametrize("free_gib", [12, 20, 100])
def test_pools_and_scratch_fill_the_free_memory_and_no_more(free_gib):
    capacity = plan(free_gib * GIB)
    used = pool_bytes(capacity) + scratch_bytes(FLASH, capacity.buckets[-1], capacity.slots)
    assert 0.85 * free_gib * GIB < used <= free_gib * GIB


def test_a_size_in_bytes_covers_entries_windows_and_tails():
    capacity = plan(None, kv_cache_memory_bytes=GIB)
    assert GIB - 2**20 < pool_bytes(capacity) <= GIB


def test_the_default_length_is_lowered_to_what_fits_but_a_chosen_one_is_refused():
    assert plan(100 * GIB).max_model_len == FLASH.config.max_positions
    assert plan(100 * GIB, num_gpu_blocks_override=3).max_model_len == 384
    with pytest.raises(ValueError, match=r"max_model_len is 385, .* only 384"):
        plan(100 * GIB, num_gpu_blocks_override=3, max_model_len=385)


def test_the_default_number_of_slots_is_lowered_to_what_fits_but_a_chosen_one_is_refused():
    assert 1 < plan(12 * GIB).slots < 256
    with pytest.raises(ValueError, match="max_num_seqs=256"):
        plan(12 * GIB, max_num_seqs=256)


def test_no_page_is_made_that_could_never_be_filled():
    small = {"max_num_seqs": 2, "max_model_len": 1000}
    assert plan(100 * GIB, **small, enable_prefix_caching=False).entry_pages == 16
    assert plan(100 * GIB, **small).entry_pages == 32_768


def test_snapshots_take_a_quarter_of_the_cache_but_never_a_request_s_length():
    def snapshot_bytes(size):
        on, off = (
            plan(None, kv_cache_memory_bytes=size, max_num_seqs=16, enable_prefix_caching=caching)
            for caching in (True, False)
        )
        assert on.max_model_len == off.max_model_len
        return pool_bytes(on) - pool_bytes(replace(on, window_pages=off.window_pages))

    assert 0.24 * 20 * GIB < snapshot_bytes(20 * GIB) < 0.25 * 20 * GIB
    assert snapshot_bytes(2 * GIB) == 0


def test_the_cpu_s_pool_is_modest_but_grows_to_a_chosen_length():
    assert (plan(None).entry_pages, plan(None).window_pages) == (512, 512 + 3 * 32 + 4)
    assert plan(None, max_model_len=200_000).entry_pages == 1563


def test_a_pool_that_int32_cannot_number_is_refused():
    with pytest.raises(ValueError, match="int32"):
        pool_bytes(plan(None, num_gpu_blocks_override=2**26))


@pytest.mark.parametrize(
    ("started", "configured", "limit", "expected"),
    [(False, None, 50, 40), (True, None, 75, 40), (False, "0.25", 25, 15)],
)
def test_the_share_of_a_gpu_holds_whether_or_not_the_backend_has_started(
    monkeypatch, started, configured, limit, expected
):
    stats = {"bytes_limit": limit * GIB, "bytes_in_use": 10 * GIB}
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    environment = {"XLA_PYTHON_CLIENT_MEM_FRACTION": configured} if configured else {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(jax_setup, "backends_are_initialized", lambda: started)
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert jax_setup.free_bytes(jax_setup.start_device(0.5), 0.5) == pytest.approx(expected * GIB)
    assert ("XLA_CLIENT_MEM_FRACTION" in environment) == (not started and not configured)
