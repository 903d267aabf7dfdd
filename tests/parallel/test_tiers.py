"""A tier serves any mesh: neither its keys nor its pages depend on where anything is held."""

import pytest
from flax import serialization

from dsv4_jax import LLM
from dsv4_jax.runtime.hosts.link import _as_lists
from dsv4_jax.runtime.numerics import HostNumerics, numerics_digest
from dsv4_jax.tiers.stores import open_store
from tests.engine.engines import BANKS, SMALL, Setup, loaded
from tests.engine.support import (
    assert_same_outputs,
    fresh_llm,
    generate,
    hitting,
    metric,
    prompt,
    worker,
)
from tests.goldens import golden_folder
from tests.parallel.meshes import MIXED, needs_eight

pytestmark = [needs_eight, pytest.mark.slow]


@pytest.mark.parametrize("layout", BANKS.values(), ids=BANKS)
@pytest.mark.parametrize("offloaded", [0, 3])
def test_the_keys_are_one_device_s_wherever_the_experts_are(layout, offloaded):
    setups = (
        Setup("window", "auto", layout, rows=SMALL, offloaded=offloaded),
        Setup("window", "auto"),
    )
    assert len({loaded(setup).engine.runner.numerics() for setup in setups}) == 1


@pytest.mark.parametrize("prefills", ["the mesh", "one device"])
def test_one_engine_prefills_and_another_decodes_to_the_bit(tmp_path, prefills):
    def on_mesh(**changes):
        return fresh_llm(layout=MIXED, step_tokens=200, buckets=(208,), **changes)

    tokens, stores = prompt(3 * 128 + 7), [open_store(f"dir:{tmp_path}", 1)]
    first, second = on_mesh(stores=stores), fresh_llm(stores=stores)
    if prefills == "one device":
        first, second = second, first
    for llm in (first, second):
        generate(llm, [[5]], hitting(max_tokens=1))  # so that a stripe starts on the second shard
    ask = {"kv_transfer_params": {"do_remote_decode": True}}
    (handed,) = generate(first, [tokens], hitting(max_tokens=1, extra_args=ask))
    answer = {"kv_transfer_params": handed.kv_transfer_params}
    (decoded,) = generate(second, [tokens], hitting(extra_args=answer))
    assert decoded.num_cached_tokens == 3 * 128
    assert metric(second, "dsv4:handoffs", outcome="received") == 1
    assert_same_outputs(decoded, generate(fresh_llm(), [tokens], hitting())[0])


def test_the_keys_are_the_same_when_the_shards_are_on_two_hosts():
    llm = loaded(Setup("window", "auto", BANKS["ffn"], rows=SMALL))
    common, shards = worker(llm).numerics()
    leader, follower = HostNumerics(common, shards[::2]), HostNumerics(common, shards[1::2])
    sent = serialization.msgpack_restore(serialization.msgpack_serialize(_as_lists(follower)))
    assert numerics_digest([leader, sent]) == llm.engine.runner.numerics()
    assert numerics_digest([leader]) != llm.engine.runner.numerics()


@pytest.mark.exhaustive(reason="CI copies pages that are cut by head, and hands off V4's")
def test_pages_pass_between_meshes_that_cut_the_kv_heads_differently(tmp_path):
    def llama(**keywords):
        sizes = {"max_num_batched_tokens": SMALL, "num_gpu_blocks_override": 6}
        return LLM(golden_folder("llama"), kv_tiers=[f"dir:{tmp_path}"], **sizes, **keywords)

    engines = [llama(tensor_parallel_size=2, decode_context_parallel_size=2), llama()]
    for seed, (first, second) in enumerate([engines, engines[::-1]]):
        tokens = prompt(2 * 128 + 7, seed)
        (cold,), (resumed,) = (generate(llm, [tokens], hitting()) for llm in (first, second))
        assert (cold.num_cached_tokens, resumed.num_cached_tokens) == (0, 256)
        assert_same_outputs(resumed, cold)
