"""The engine on a mesh: the goldens, and one device's bits, whatever the replica or chunk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.runtime.compile.abstract import abstract_params, abstract_state
from dsv4_jax.runtime.fit.weights import device_bytes
from dsv4_jax.tiers.stores import open_store
from serving.cli import main
from tests.engine.support import (
    GOLDENS,
    all_logprobs,
    assert_idle,
    assert_same,
    assert_same_outputs,
    compilations,
    expected,
    fresh_llm,
    generate,
    hitting,
    metric,
    prompt,
    traced,
    worker,
)
from tests.parallel.meshes import MIXED, needs_eight

pytestmark = [needs_eight, pytest.mark.slow]

CHUNK = 200  # in the one bucket that these engines compile
RULES = {"frequency_penalty": 1.0, "logit_bias": {7: 2.0}, "logprobs_mode": "processed_logprobs"}


def on_mesh(**changes):
    return fresh_llm(layout=MIXED, **{"step_tokens": CHUNK, "buckets": (208,)} | changes)


def test_a_mixed_mesh_meets_the_golden_with_one_device_s_bits_and_one_replica_idle():
    prompts = [expected("mtp", "tokens").tolist()]
    (output,) = generate(on_mesh(), prompts, traced())
    assert_same(output, generate(fresh_llm(), prompts, traced())[0])
    reference = jax.nn.log_softmax(expected("mtp", "exact.logits"))
    assert np.abs(all_logprobs(output)[: len(reference)] - reference).max() < 1e-4


@pytest.mark.exhaustive(reason="CI traces two replicas in the FFN split, and shards in a notebook")
def test_every_replica_traces_the_golden_s_choices_and_replays_them_to_the_bit():
    tokens = expected("mtp", "tokens").tolist()
    pairs = [tokens[:1]], [tokens[1:], tokens[1:300]]
    llm = on_mesh(traces=True)
    used, traced_scores = replicas_used(llm), llm.score(*pairs, trace=True, use_tqdm=False)
    assert sorted(used) == [0, 1]
    for score in traced_scores:
        for kind, by_layer in {"experts": score.trace.experts, "index": score.trace.picks}.items():
            for layer, chosen in by_layer.items():
                golden = expected("mtp", f"exact.{kind}.{layer}")[: len(score.logprobs)]
                np.testing.assert_array_equal(np.sort(chosen), np.sort(golden))
    replayed = llm.score(*pairs, replay=[each.trace for each in traced_scores], use_tqdm=False)
    for scores in zip(traced_scores, replayed, llm.score(*pairs, use_tqdm=False), strict=True):
        assert len({score.logprobs.tobytes() for score in scores}) == 1


def replicas_used(llm):
    used, launch = [], llm.engine.runner.launch

    def watched(batch):
        used.extend(
            chunk.sequence.replica for own in batch.chunks for chunk in own if chunk.admitted
        )
        return launch(batch)

    llm.engine.runner.launch = watched
    return used


def test_a_result_depends_on_neither_its_replica_nor_its_neighbours():
    prompts, params = [prompt(260), prompt(1), prompt(131, 1)], traced(**RULES)
    alone = [generate(on_mesh(), [tokens], params)[0] for tokens in prompts]
    llm = on_mesh(step_tokens=77)
    used = replicas_used(llm)
    together = generate(llm, [prompts[1], prompts[0], prompts[2]], params)
    assert used == [0, 0, 1]
    for output, plain in zip(together, [alone[1], alone[0], alone[2]], strict=True):
        assert_same(output, plain)
    assert_idle(llm)


def test_pages_come_back_from_a_shard_and_through_a_tier_to_another_replica():
    tokens, store = prompt(3 * 128 + 1), open_store("host:1GiB", 1)
    first = on_mesh(stores=[store])
    used = replicas_used(first)
    _, cold = generate(first, [prompt(5, 1), tokens], hitting())
    (warm,) = generate(first, [tokens], hitting())
    assert used == [0, 1, 1]
    second = on_mesh(stores=[store])
    used = replicas_used(second)
    (fetched,) = generate(second, [tokens], hitting())
    assert (used, metric(second, "vllm:external_prefix_cache_hits")) == ([0], 384)
    for hit in (warm, fetched):
        assert hit.num_cached_tokens == 384
        assert_same_outputs(hit, cold)


def test_a_full_shard_preempts_although_another_has_room():
    """Each replica has two sequences, whose third pages do not both fit its first shard."""
    prompts, params = [prompt(254, seed) for seed in range(4)], hitting(max_tokens=6)
    llm = on_mesh()
    outputs = generate(llm, prompts, params)
    assert metric(llm, "vllm:num_preemptions") > 0
    assert_same_outputs(outputs[-1], generate(on_mesh(), prompts[-1:], params)[0])
    assert_idle(llm)


def test_no_token_is_dropped_when_all_choose_one_device_s_experts():
    def skew(params):
        routing = params.moe.routing
        tables = jnp.broadcast_to(jnp.arange(3), routing.tables.shape)
        routing = routing.replace(bias=routing.bias.at[:, :3].add(100), tables=tables)
        return params.replace(moe=params.moe.replace(routing=routing))

    prompts = [prompt(CHUNK, seed) for seed in range(2)]
    spread, plain = (
        generate(llm, prompts, traced(max_tokens=1))
        for llm in (on_mesh(edit_params=skew), fresh_llm(edit_params=skew))
    )
    for ours, theirs in zip(spread, plain, strict=True):
        assert_same(ours, theirs)


def test_new_weights_need_no_new_program():
    llm = on_mesh(edit_params=lambda params: jax.tree.map(jnp.copy, params))
    (old,) = generate(llm, [[5, 6]], traced())
    llm.update_weights({"layers.0.attn.attn_sink": np.array([0, 0, 0, 9], np.float32)})
    with compilations() as compiled:
        (new,) = generate(llm, [[5, 6]], traced())
    assert compiled == []
    assert (all_logprobs(new)[0] != all_logprobs(old)[0]).any()
    llm.update_weights(GOLDENS / "mtp")
    assert_same(generate(llm, [[5, 6]], traced())[0], old)


def test_a_plan_s_shapes_are_those_on_the_devices():
    llm = on_mesh()
    own, last = worker(llm), jax.devices()[7]
    abstract = abstract_params(own.model), abstract_state(own.model, llm.engine.capacity)
    for real, planned in zip((own.params, own.state), abstract, strict=True):
        shards = [shard for x in jax.tree.leaves(real) for shard in x.addressable_shards]
        assert sum(s.data.nbytes for s in shards if s.device == last) == device_bytes(planned)


@pytest.mark.exhaustive(reason="CI probes one device, and tests drafts and hits on each mesh")
def test_the_probe_finds_no_differing_bit_with_drafts_on(capsys):
    flags = f"--model={GOLDENS / 'dspark'} --max-prompt-len=257 --no-second-process"
    flags += " --max-num-seqs=4 --max-num-batched-tokens=64 --num-gpu-blocks-override=8"
    flags += " --data-parallel-size=2 --decode-context-parallel-size=2"
    drafts = '--speculative-config={"method": "dspark", "num_speculative_tokens": 2}'
    assert main(["probe", "--enable-expert-parallel", drafts, *flags.split()]) == 0
    table = capsys.readouterr().out
    assert (table.count("on every data replica"), table.count("with drafts")) == (1, 3)
