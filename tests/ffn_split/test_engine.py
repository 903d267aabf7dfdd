"""Both sides in one process. Every engine has microbatches of one size, to share its programs."""

import ctypes
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.runtime.ffn_split.stages import microbatch_rows
from dsv4_jax.runtime.ffn_split.worker import FfnSplitWorker
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.tiers.stores import open_store
from tests.engine.engines import SPLIT_SHARDS, SPLITS, new_engine, split
from tests.engine.support import (
    all_logprobs,
    assert_idle,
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
def test_split_steps_meet_the_goldens_and_unsplit_ones_give_the_same_bits(name, topology):
    assert [microbatch_rows(bucket) for bucket in (UNSPLIT, SPLIT)] == [(32,), (32, 32)]
    tokens, logprobs = golden(name)
    (halved,), (whole,) = (
        generate(fresh_llm(name, topology, bucket), [tokens], traced(max_tokens=2))
        for bucket in (SPLIT, UNSPLIT)
    )
    assert np.abs(all_logprobs(halved)[:-1] - logprobs).max() < 1e-4
    assert_same(halved, whole)


@pytest.mark.parametrize(("name", "topology"), [("glm", "2:1"), ("mtp", "4:2")])
@pytest.mark.parametrize("lengths", [(1,), (3, 1), (63, 2), (131, 5, 40, 1)], ids=str)
def test_empty_and_unequal_microbatches_change_no_bit(name, topology, lengths):
    """One token leaves three of the replicas' four microbatches empty."""
    prompts, llm = [prompt(n, n) for n in lengths], fresh_llm(name, topology, SPLIT)
    assert name == "glm" or llm.engine.config.layers[0].ffn.hashed
    for tokens, output in zip(prompts, generate(llm, prompts, traced()), strict=True):
        assert_same(output, *generate(fresh_llm(name, topology, UNSPLIT), [tokens], traced()))
    assert_idle(llm)


def test_split_and_unsplit_steps_follow_each_other_with_hits_on_context_shards():
    prompts = [prompt(260), prompt(3, 1), prompt(300)[:257]]
    cold = fresh_llm("mtp", "4:2", UNSPLIT, caches_prefixes=False)
    plain = generate(cold, prompts, hitting())
    llm = fresh_llm("mtp", "4:2", UNSPLIT, SPLIT, stores=[open_store("host:1GiB", 1)])
    outputs = generate(llm, prompts[:2], hitting()) + generate(llm, prompts[2:], hitting())
    llm.reset_prefix_cache()
    outputs += generate(llm, prompts[:1], hitting())
    for output, alone in zip(outputs, [*plain, plain[0]], strict=True):
        assert_same_outputs(output, alone)
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 256, 256]
    assert min(steps(llm, UNSPLIT), steps(llm, SPLIT)) >= 4


def test_v41_meets_its_goldens_with_engram_the_decoder_s_tail_and_drafts():
    llm, (tokens, logprobs) = fresh_llm("v41", "shards", SPLIT), golden("v41")
    check_drafts_at(llm, "v41", golden_arrays("v41")["draft_positions"].argmax())
    assert metric(llm, "dsv4:decoder_skipped_tokens") > 0
    (output,) = generate(llm, [tokens], traced(max_tokens=1))
    assert np.abs(all_logprobs(output) - logprobs).max() < 1e-4


def test_drafts_that_are_cut_between_microbatches_change_no_bit():
    tokens, params = prompt(120), hitting(max_tokens=14)
    (plain,) = generate(fresh_llm("v41", "shards", SPLIT, drafts=0), [tokens], params)
    llm = fresh_llm("v41", "shards", SPLIT)
    with scripted(tokens + plain.outputs[0].token_ids, 4, FfnSplitWorker):
        assert_same_outputs(*generate(llm, [tokens], params), plain)
    assert metric(llm, "vllm:spec_decode_num_accepted_tokens") >= 8


@jax.jit
def stalled(x, gate):
    """Keeps its device busy until the host writes to `gate`. A callback would block the host."""
    _, zeros = jax.lax.while_loop(
        lambda state: gate[state[0]] == 0,
        lambda state: (1 - state[0], state[1] @ state[1]),
        (0, jnp.zeros((64, 64))),
    )
    return x + zeros[0, 0]


def test_both_microbatches_get_on_while_the_ffn_is_stalled(monkeypatch):
    """The whole step is launched, and attention computes both first layers, with no answer yet."""
    llm, tokens = fresh_llm("glm", "2:1", SPLIT), prompt(50)
    (plain,) = generate(llm, [tokens], traced(max_tokens=1))
    own, questions, order = worker(llm), [], []
    send = own.bridge.send
    gate = jnp.zeros(2, jnp.int8, device=own.ffn_mesh.devices.item()).block_until_ready()
    open_gate = functools.partial(ctypes.memset, gate.unsafe_buffer_pointer(), 1, 2)

    def sent(question):
        questions.append(question)
        first, *others = send(question)
        return [first._replace(x=stalled(first.x, gate)) if not questions[1:] else first, *others]

    def noted(name):
        real = getattr(own.attention, name)

        def program(*arrays, **static):
            order.append(name)
            return real(*arrays, **static)

        return program

    monkeypatch.setattr(own.bridge, "send", sent)
    for name in ("attend", "absorb"):
        monkeypatch.setattr(own.attention, name, noted(name))
    request = llm.engine.prepare(Prompt(tokens), hitting(max_tokens=1, logprobs=None))
    llm.engine.add(request)
    giving_up = threading.Timer(30, open_gate)  # so that a host that waits fails the test
    giving_up.start()
    try:
        llm.engine.step()
        jax.block_until_ready(questions[:2])
        assert not any(question.x.is_ready() for question in questions[2:])
    finally:
        giving_up.cancel()
        open_gate()
    turns = 2 * (len(llm.engine.config.layers) - 1)
    assert order == ["attend"] * 2 + ["absorb", "attend"] * turns + ["absorb"] * 2
    llm.engine.step()
    assert request.output().outputs[0].token_ids == plain.outputs[0].token_ids


def test_an_interruption_between_two_layers_leaves_the_engine_usable(monkeypatch):
    llm, tokens = fresh_llm("glm", "2:1", SPLIT), prompt(70)
    (plain,) = generate(llm, [tokens], traced())

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(worker(llm).bridge, "receive", interrupt)
        with pytest.raises(KeyboardInterrupt):
            generate(llm, [prompt(90, 1)], traced())
    assert_same(*generate(llm, [tokens], traced()), plain)


def test_traces_bring_back_the_golden_choices_and_replayed_experts_reach_the_ffn():
    llm, arrays = fresh_llm("glm", "2:1", UNSPLIT, traces=True), golden_arrays("glm")
    tokens = arrays["tokens"].tolist()
    score = functools.partial(llm.score, [tokens[:1]], [[*tokens[1:], 0]], use_tqdm=False)
    (own,) = score(trace=True)
    chosen = {f"experts_{layer}": np.sort(x) for layer, x in own.trace.experts.items()}
    chosen |= {f"picks_{layer}": picks for layer, picks in own.trace.picks.items()}
    np.testing.assert_equal(
        chosen, {key: x for key, x in arrays.items() if key.startswith(("experts_", "picks_"))}
    )
    layer, experts = max(own.trace.experts.items())
    others = (experts + 1) % 8
    (changed,) = score(trace=True, replay=type(own.trace)(experts={layer: others}))
    np.testing.assert_array_equal(changed.trace.experts[layer], others)
    assert (changed.logprobs != own.logprobs).all()
