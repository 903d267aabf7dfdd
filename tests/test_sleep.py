"""`sleep` frees the devices' memory, and `wake_up` brings back the same bits with no compiling."""

import jax
import jax.numpy as jnp
import pytest

from dsv4_jax import functional
from dsv4_jax.runtime import sleep
from dsv4_jax.runtime import worker as worker_module
from tests.engine.engines import WHOLE
from tests.engine.support import (
    assert_same_outputs,
    compilations,
    fresh_llm,
    generate,
    hitting,
    prompt,
    worker,
)
from tests.goldens import golden_folder, tensors_of

pytestmark = pytest.mark.slow
FOLDER = golden_folder("mtp")


def with_own_weights(**options):
    def copied(params):
        return jax.tree.map(jnp.copy, params)

    return fresh_llm(step_tokens=WHOLE, edit_params=copied, **options)


@pytest.fixture
def llm():
    return with_own_weights(dtype="auto")


def ask(llm):
    return generate(llm, [prompt(130)], hitting())[0]


def live_bytes():
    return sum(x.nbytes for x in jax.live_arrays())


def size(arrays):
    return sum(x.nbytes for x in jax.tree.leaves(arrays))


def test_level_1_frees_the_weights_and_pools_and_wakes_to_the_same_bits(llm):
    before, own = ask(llm), worker(llm)
    assert ask(llm).num_cached_tokens == 128
    weights, state = size(own.params), size(own.state)
    with compilations() as compiled:
        for _ in range(2):
            awake = live_bytes()
            llm.sleep()
            asleep = live_bytes()
            assert awake - asleep >= weights + state
            llm.sleep()  # which changes nothing
            llm.wake_up(tags=["weights"])
            assert (llm.is_sleeping(), live_bytes() - asleep) == (True, weights)
            with pytest.raises(ValueError, match="asleep"):
                ask(llm)
            llm.wake_up()
            llm.wake_up()
            after = ask(llm)
            assert (llm.is_sleeping(), after.num_cached_tokens) == (False, 0)
            assert_same_outputs(after, before)
    assert not compiled


@pytest.mark.parametrize("source", ["checkpoint", "params", "tensors"])
def test_level_2_serves_nothing_until_updates_have_brought_every_tensor(llm, source):
    before = ask(llm)
    llm.sleep(1)
    llm.sleep(2)
    assert size([*worker(llm)._stowed._shards]) < 1024  # constants
    llm.wake_up(tags=["kv_cache"] if source == "params" else None)  # an update wakes the weights
    if source == "tensors":
        tensors = tensors_of(FOLDER)
        last = {name: tensors.pop(name) for name in ["layers.1.attn.attn_sink"]}
        llm.update_weights(tensors)
        with pytest.raises(
            ValueError, match=r"1 of their tensors, such as layers.1.attn.attn_sink"
        ):
            ask(llm)
        llm.update_weights(last)
    else:
        with pytest.raises(ValueError, match="asleep" if source == "params" else "level 2 dropped"):
            ask(llm)
        llm.update_weights(FOLDER if source == "checkpoint" else functional.load(FOLDER)[1])
    assert_same_outputs(ask(llm), before)


def test_level_2_keeps_a_draft_head_which_no_trainer_sends():
    llm = with_own_weights(speculative=3)
    head = jax.tree.map(jnp.copy, worker(llm).params.draft)
    llm.sleep(2)
    llm.wake_up()
    assert jax.tree.all(jax.tree.map(jnp.array_equal, head, worker(llm).params.draft))
    assert not worker(llm).params.attention.kv_gain.any()


def test_a_trainer_is_lent_no_weights_that_are_asleep_or_dropped(llm):
    def assert_refused():
        with pytest.raises(ValueError, match="weights are asleep, or were dropped"):
            functional.frozen(llm)

    llm.sleep()
    assert_refused()
    llm.wake_up(["weights"])  # the KV cache may sleep on
    assert functional.frozen(llm)[1].weights().params.attention.kv_gain.any()
    llm.sleep(2)
    llm.wake_up()
    assert_refused()


def test_waking_can_be_tried_again_once_there_is_room(llm, monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    before = ask(llm)
    llm.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(sleep, "_to_devices", full)
        with pytest.raises(MemoryError):
            llm.wake_up()
    llm.wake_up()
    assert_same_outputs(ask(llm), before)


def test_a_refused_sleep_leaves_the_engine_serving(llm, monkeypatch):
    stream = llm.stream(prompt(3), hitting())
    next(stream)
    with pytest.raises(ValueError, match="mid-request"):
        llm.sleep()
    stream.close()
    for level in 0, 3, True, "1":
        with pytest.raises(ValueError, match="level must be"):
            llm.sleep(level)
    for tags in "weights", [], ["pools"]:
        with pytest.raises(ValueError, match="tags must be"):
            llm.wake_up(tags)
    monkeypatch.setattr(worker_module, "available_host_bytes", lambda: -1)
    with pytest.raises(ValueError, match="Level 2 drops them instead"):
        llm.sleep()
    assert not llm.is_sleeping()
    assert len(ask(llm).outputs[0].token_ids) == 4
