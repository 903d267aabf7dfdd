"""Both sides in one process. Each bucket is a whole step to compile, so CI has few of them."""

import functools
import itertools
import threading

import jax
import numpy as np
import psutil
import pytest

from dsv4_jax import LLM
from dsv4_jax.runtime.ffn_split import arrays, attention_side, ffn_side, programs
from dsv4_jax.runtime.ffn_split.link import microbatch_rows
from dsv4_jax.tiers.stores import open_store
from tests.engine import support
from tests.engine.engines import SPLIT_SHARDS, SPLITS, new_engine, split
from tests.engine.support import (
    all_logprobs,
    assert_idle,
    assert_masks_hold_with_drafts,
    assert_same,
    assert_same_outputs,
    expected,
    generate,
    hitting,
    metric,
    prompt,
    scripted,
    steps,
    traced,
    worker,
)
from tests.engine.test_families import check_drafts_at
from tests.goldens import FAMILIES, golden_arrays
from tests.parallel.meshes import needs_eight

pytestmark = [needs_eight, pytest.mark.slow]
UNSPLIT, SPLIT = 32, 64
TOPOLOGIES = SPLITS | {"shards": SPLIT_SHARDS}
OTHER_SPLITS = pytest.mark.exhaustive(
    reason="CI runs V4 at 4:2, GLM at 2:1, offloading at 2:2, and two hosts at 1:1"
)
BOTH_KINDS = pytest.mark.exhaustive(reason="CI mixes split and unsplit steps on two hosts")
one_device = functools.partial(support.fresh_llm, dtype="float32")


def fresh_llm(name, topology, *buckets, stores=(), **changes):
    sizes = {"buckets": buckets, "step_tokens": buckets[-1]}
    return new_engine(split(name, TOPOLOGIES[topology]), stores, **sizes | changes)


def golden(name):
    """Its tokens, and the log-probabilities after each."""
    if name in FAMILIES:
        tokens, logits = (golden_arrays(name)[key] for key in ("tokens", "logits"))
    else:
        tokens, logits = expected(name, "tokens"), expected(name, "exact.logits")
    return tokens.tolist(), logits - np.log(np.exp(logits.astype(float)).sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        pytest.param(name, topology, marks=() if topology in usual else OTHER_SPLITS)
        for topology in SPLITS
        # The tests below need the programs of the usual ones anyway.
        for name, usual in [("mtp", ["4:2"]), ("glm", ["2:1"])]
    ],
)
def test_split_steps_meet_the_goldens_with_one_device_s_bits(name, topology):
    assert [microbatch_rows(bucket) for bucket in (UNSPLIT, SPLIT)] == [(32,), (32, 32)]
    tokens, logprobs = golden(name)
    (output,) = generate(fresh_llm(name, topology, SPLIT), [tokens], traced(max_tokens=2))
    assert np.abs(all_logprobs(output)[:-1] - logprobs).max() < 1e-4
    assert_same(output, *generate(one_device(name), [tokens], traced(max_tokens=2)))


@pytest.mark.parametrize(("name", "topology"), [("glm", "2:1"), ("mtp", "4:2")])
@pytest.mark.parametrize("lengths", [(1,), (3, 1), (63, 2), (131, 5, 40, 1)], ids=str)
def test_empty_and_unequal_microbatches_change_no_bit(name, topology, lengths):
    """One token leaves three of the replicas' four microbatches empty."""
    prompts, llm = [prompt(n, n) for n in lengths], fresh_llm(name, topology, SPLIT)
    assert name == "glm" or llm.engine.config.layers[0].ffn.hashed
    for tokens, output in zip(prompts, generate(llm, prompts, traced()), strict=True):
        assert_same(output, *generate(one_device(name), [tokens], traced()))
    assert_idle(llm)


@pytest.mark.parametrize(
    "buckets", [(SPLIT,), pytest.param((UNSPLIT, SPLIT), marks=BOTH_KINDS)], ids=str
)
def test_hits_on_context_shards_give_one_device_s_bits(buckets):
    prompts = [prompt(260), prompt(3, 1), prompt(300)[:257]]
    plain = generate(one_device("mtp", caches_prefixes=False), prompts, hitting())
    llm = fresh_llm("mtp", "4:2", *buckets, stores=[open_store("host:1GiB", 1)])
    outputs = generate(llm, prompts[:2], hitting()) + generate(llm, prompts[2:], hitting())
    llm.reset_prefix_cache()
    outputs += generate(llm, prompts[:1], hitting())
    for output, alone in zip(outputs, [*plain, plain[0]], strict=True):
        assert_same_outputs(output, alone)
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 256, 256]
    assert min(steps(llm, bucket) for bucket in buckets) >= 4


def test_v41_meets_its_goldens_with_engram_the_decoder_s_tail_and_drafts():
    llm, (tokens, logprobs) = fresh_llm("v41", "shards", SPLIT), golden("v41")
    check_drafts_at(llm, "v41", golden_arrays("v41")["draft_positions"].argmax())
    assert metric(llm, "dsv4:decoder_skipped_tokens") > 0
    (output,) = generate(llm, [tokens], traced(max_tokens=1))
    assert np.abs(all_logprobs(output) - logprobs).max() < 1e-4
    assert_same(output, *generate(one_device("v41"), [tokens], traced(max_tokens=1)))


def test_drafts_that_are_cut_between_microbatches_change_no_bit():
    tokens, params = prompt(120), hitting(max_tokens=14)
    (plain,) = generate(fresh_llm("v41", "shards", SPLIT, drafts=0), [tokens], params)
    llm = fresh_llm("v41", "shards", SPLIT)
    with scripted(tokens + plain.outputs[0].token_ids, 4):
        assert_same_outputs(*generate(llm, [tokens], params), plain)
    assert metric(llm, "vllm:spec_decode_num_accepted_tokens") >= 8


def test_held_rows_are_sampled_on_the_attention_side():
    plain = fresh_llm("v41", "shards", SPLIT, drafts=0)
    assert_masks_hold_with_drafts(fresh_llm("v41", "shards", SPLIT), plain)


def test_one_microbatch_attends_while_the_other_is_in_its_ffn(monkeypatch):
    """Stand-ins for the sublayers wait for each other, so a step that took turns would fail."""
    layers, barrier, met = 2, threading.Barrier(2, timeout=30), []

    def meeting(turns_with_company):
        turns = itertools.count()

        def meet(x):
            if (turn := next(turns)) in turns_with_company:
                barrier.wait()
                met.append(turn)
            return x

        return lambda x: jax.pure_callback(meet, x, x)

    attend, answer = meeting(range(1, 2 * layers)), meeting(range(2 * layers - 1))
    monkeypatch.setattr(attention_side, "paged_attention", lambda *a: (attend(a[3]), a[4], None))
    monkeypatch.setattr(ffn_side, "feed_forward", lambda *a: (answer(a[4]), None, None))
    monkeypatch.setattr(programs, "split_step_program", programs.split_step_program.__wrapped__)
    shallow = {"num_hidden_layers": layers}
    llm = LLM(hf_overrides=shallow, ffn_parallel_size=1, max_num_batched_tokens=SPLIT)
    generate(llm, [prompt(50)], hitting(max_tokens=1, logprobs=None))
    assert sorted(met) == [0, 1, 1, 2, 2, 3]


def test_a_step_is_one_launch_and_a_run_of_them_converts_only_their_results(monkeypatch):
    llm, params = fresh_llm("glm", "2:1", SPLIT), hitting(max_tokens=5, logprobs=None)
    generate(llm, [prompt(5)], params)
    own, launched, opened, before = worker(llm), [], [], steps(llm, SPLIT)
    run, shards = own._run, arrays._shards
    monkeypatch.setattr(own, "_run", lambda *a, **k: launched.append(a[0]) or run(*a, **k))
    monkeypatch.setattr(arrays, "_shards", lambda x: opened.append(x) or shards(x))
    generate(llm, [prompt(5)], params)
    assert launched == [own.programs.step] * 5 == [own.programs.step] * (steps(llm, SPLIT) - before)
    assert len(opened) == 2 * len(launched)  # the tokens and the streams


def test_steps_pass_on_both_the_pools_and_their_placeholders_where_they_lie():
    def addresses():
        pools = worker(llm)._state.joint.pools.values()
        return [part.data.unsafe_buffer_pointer() for x in pools for part in x.addressable_shards]

    llm = fresh_llm("glm", "2:1", SPLIT)
    before = addresses()
    generate(llm, [prompt(70)], traced(presence_penalty=1))  # which sets rules between steps
    assert addresses() == before


@pytest.mark.exhaustive(reason="CI checks that placeholders take no memory, and are not copied")
def test_the_ffn_device_never_touches_the_pools():
    shallow = {"num_hidden_layers": 1, "compress_ratios": [4], "max_position_embeddings": 2**20}
    sizes = {"kv_cache_memory_bytes": 2**31, "max_num_batched_tokens": SPLIT}
    llm = LLM(hf_overrides=shallow, load_format="dummy", ffn_parallel_size=1, **sizes)
    pools = sum(x.nbytes for x in jax.block_until_ready(worker(llm).state.pools).values())
    before = psutil.Process().memory_info().rss
    generate(llm, [prompt(70)], traced())
    assert psutil.Process().memory_info().rss - before < pools / 2 > 2**29


def test_an_interruption_as_a_step_returns_leaves_the_engine_usable(monkeypatch):
    llm, tokens = fresh_llm("glm", "2:1", SPLIT), prompt(70)
    (plain,), own = generate(llm, [tokens], traced()), worker(llm)
    step = own.programs.step

    def interrupted(*arrays, **static):
        step(*arrays, **static)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(own, "programs", own.programs._replace(step=interrupted))
        with pytest.raises(KeyboardInterrupt):
            generate(llm, [prompt(90, 1)], traced())
    assert_same(*generate(llm, [tokens], traced()), plain)


def test_traces_bring_back_the_golden_choices_and_replayed_experts_reach_the_ffn():
    llm, stored = fresh_llm("glm", "2:1", UNSPLIT, traces=True), golden_arrays("glm")
    tokens = stored["tokens"].tolist()
    score = functools.partial(llm.score, [tokens[:1]], [[*tokens[1:], 0]], use_tqdm=False)
    (own,) = score(trace=True)
    chosen = {f"experts_{layer}": np.sort(x) for layer, x in own.trace.experts.items()}
    chosen |= {f"picks_{layer}": picks for layer, picks in own.trace.picks.items()}
    np.testing.assert_equal(
        chosen, {key: x for key, x in stored.items() if key.startswith(("experts_", "picks_"))}
    )
    layer, experts = max(own.trace.experts.items())
    others = (experts + 1) % 8
    (changed,) = score(trace=True, replay=type(own.trace)(experts={layer: others}))
    np.testing.assert_array_equal(changed.trace.experts[layer], others)
    assert (changed.logprobs != own.logprobs).all()
