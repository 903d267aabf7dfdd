"""V4.1, GLM-5.2 and V3.2 against their goldens: alone, and on a mesh with drafts and hits."""

import functools
from operator import itemgetter

import jax
import numpy as np
import pytest

from dsv4_jax import functional
from dsv4_jax.cache.pages import Lifetime
from dsv4_jax.checkpoint.engram import EngramTables
from dsv4_jax.model.drafters import drafter_of
from dsv4_jax.model.drafters.blocks import Cursor
from dsv4_jax.parallel.sharding import BY_REPLICA, REPLICATED, mesh_part
from dsv4_jax.runtime import runner
from dsv4_jax.runtime.compile.programs import step_specs
from dsv4_jax.tiers.stores import open_store
from tests.compiling import quick_jit
from tests.engine import support
from tests.engine.engines import DRAFTS, MESHES, SLOTS, SMALL, WHOLE
from tests.engine.support import (
    after_drafting,
    all_logprobs,
    assert_idle,
    assert_same_outputs,
    fresh_llm,
    generate,
    hitting,
    metric,
    prompt,
    scripted,
    traced,
)
from tests.goldens import FAMILIES, golden_arrays, golden_folder
from tests.parallel.meshes import needs_eight

pytestmark = pytest.mark.slow

every_family = pytest.mark.parametrize("name", FAMILIES)
SHARDS_IN_V41 = pytest.mark.exhaustive(
    reason="CI runs context shards on V4.1, and its head on V3.2"
)


def log_softmax(logits):
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(1, keepdims=True))


def test_v41_looks_up_a_prompt_s_rows_before_it_waits_for_the_step_in_flight(monkeypatch):
    llm, events = fresh_llm("v41-short"), []
    look_up, late = EngramTables.rows, runner.pack_late_ngrams

    def counted(tables, ngrams):
        events.append(int((ngrams[:, 0] >= 0).sum()))
        return look_up(tables, ngrams)

    monkeypatch.setattr(EngramTables, "rows", counted)
    monkeypatch.setattr(runner, "pack_late_ngrams", lambda *a: events.append("wait") or late(*a))
    generate(llm, [prompt(1), prompt(30)], hitting(max_tokens=2, logprobs=None))
    assert events == [16, "wait", 0, 15, "wait", 1, 0, "wait", 1]


def tokens_of(name):
    return golden_arrays(name)["tokens"].tolist()


def score(name, **options):
    llm, tokens = fresh_llm(name, "float32", traces=True), tokens_of(name)
    return llm.score([tokens[:1]], [[*tokens[1:], 0]], use_tqdm=False, **options)[0]


@functools.cache
def exact_run(name):
    return score(name, trace=True, top_logprobs=-1)


@every_family
def test_logits_match_in_float32(name):
    ours, expected = exact_run(name), log_softmax(golden_arrays(name)["logits"])
    assert ours.top_logprobs.shape == expected.shape
    ranked = np.take_along_axis(expected, ours.top_token_ids, 1)
    assert np.abs(ours.top_logprobs - ranked).max() < 1e-4


@every_family
def test_every_layer_makes_the_same_choices(name):
    expected, trace = golden_arrays(name), exact_run(name).trace
    chosen = {f"experts_{layer}": np.sort(experts) for layer, experts in trace.experts.items()}
    chosen |= {f"picks_{layer}": picks for layer, picks in trace.picks.items()}
    assert chosen.keys() == {key for key in expected if key.startswith(("experts_", "picks_"))}
    for key, ours in chosen.items():
        np.testing.assert_array_equal(ours, expected[key], key)
    assert all(picks.max() >= picks.shape[1] for picks in trace.picks.values()), "none was dropped"


def test_v41_s_streams_match_after_every_layer():
    expected = golden_arrays("v41")
    for layer, streams in exact_run("v41").trace.hidden_states.items():
        ours = streams[expected["probe_positions"]]
        np.testing.assert_allclose(ours, expected["streams"][layer], rtol=0, atol=1e-4)


@every_family
def test_replayed_picks_reach_the_layers_that_borrow_them(name):
    own = exact_run(name).trace
    np.testing.assert_array_equal(score(name, replay=own).logprobs, exact_run(name).logprobs)
    layer, picks = max(own.picks.items())
    oldest = np.where(picks >= 0, np.arange(picks.shape[1]), -1)
    changed = score(name, replay=type(own)(picks={layer: oldest}), trace=True).trace
    first_row = np.flatnonzero((oldest != picks).any(1))[0]
    for each, streams in changed.hidden_states.items():
        differing = np.flatnonzero((streams != own.hidden_states[each]).any((1, 2)))
        assert list(differing[:1]) == [first_row] * (each >= layer)


def rounded_run(name):
    llm = fresh_llm(name, "auto", step_tokens=WHOLE)
    return all_logprobs(*generate(llm, [tokens_of(name)], traced(max_tokens=1)))


def relative_gaps(name, logits):
    exact = golden_arrays(name)["logits"]
    gap, spread = (x - x.mean(1, keepdims=True) for x in (logits - exact, exact))
    return np.linalg.norm(gap, axis=1) / np.linalg.norm(spread, axis=1)


def test_v41_s_rounding_stays_within_the_bounds_that_its_reference_meets():
    ours, exact = rounded_run("v41"), log_softmax(golden_arrays("v41")["logits"])
    assert np.median(relative_gaps("v41", ours)) <= 0.2
    assert (np.exp(exact) * (exact - ours)).sum(1).mean() <= 0.1
    assert (ours.argmax(1) == exact.argmax(1)).mean() >= 0.65


@pytest.mark.parametrize("name", ["glm", pytest.param("v32", marks=support.LIKE_GLM)])
def test_a_latent_model_s_rounding_moves_logits_no_further_than_its_simulation(name):
    """No outside reference rounds their caches. Changed picks matter most, from top-k on."""
    model, params = functional.load(golden_folder(name))
    tokens, rounding = golden_arrays(name)["tokens"], functional.Rounding(*[np.True_] * 4)
    simulated = quick_jit(functional.forward)(model, params, tokens, rounding=rounding).logits
    ours, theirs = (relative_gaps(name, x) for x in (rounded_run(name), simulated))
    top_k = golden_arrays(name)["picks_0"].shape[1]
    for rows in slice(top_k), slice(top_k, None):
        assert np.median(ours[rows]) <= 1.5 * np.median(theirs[rows])


def on_a_mesh(name, **changes):
    return fresh_llm(name, "float32", layout=MESHES[name], speculative=DRAFTS[name], **changes)


@functools.cache
def proposer(model, mesh):
    def propose(params, state, cursor, forced):
        def choose(logits, drafts, i):
            return forced[i, None]

        drafter = drafter_of(model.config.draft)
        return drafter.propose(model, params, state.pools, state.tables, cursor, choose)[0]

    specs = {"in_specs": (*step_specs(model)[:2], REPLICATED, REPLICATED), "out_specs": BY_REPLICA}
    return quick_jit(jax.shard_map(propose, mesh=mesh, **specs, check_vma=False))


def check_drafts_at(llm, name, row):
    """Reaches that draft position by chunks and a decode whose drafts fall. Returns the hit."""
    expected, tokens, checked = golden_arrays(name), tokens_of(name), []
    p = int(expected["draft_positions"][row])

    def edit(own, lengths, last):
        for sequence in llm.engine.scheduler.running:
            slot = sequence.replica * SLOTS + sequence.slot
            if lengths[slot] == p + 1:
                cursor = Cursor(*np.int32([[sequence.slot], [p + 1], [p + 9], [tokens[p + 1]]]))
                forced = expected["draft_tokens"][row].astype(np.int32)
                params = mesh_part(own.params, own.model.layout)
                proposal = proposer(own.model, own.mesh)(params, own.state, cursor, forced)
                checked.append(jax.tree.map(itemgetter(sequence.replica), jax.device_get(proposal)))
            last[slot, 1:] = tokens[p] ^ 1

    with after_drafting(edit):
        params = hitting(max_tokens=9, allowed_token_ids=[tokens[p]])
        (output,) = generate(llm, [tokens[: max(p, 1)]], params)
    (proposal,) = checked
    assert np.abs(proposal.logits - expected["draft_logits"][row]).max() < 1e-4
    if name == "v41":
        assert np.abs(proposal.confidences - expected["draft_confidence"][row]).max() < 1e-4
    return output.num_cached_tokens


@needs_eight
@every_family
def test_a_mesh_meets_the_goldens_drafts_included(name):
    """The longest first, so that V4.1's decoder sees only its tail; then again from a tier."""
    llm = on_a_mesh(name, stores=[open_store("host:1GiB", 1)])
    positions = golden_arrays(name)["draft_positions"]
    for row in reversed(range(len(positions))):
        check_drafts_at(llm, name, row)
    assert (metric(llm, "dsv4:decoder_skipped_tokens") > 0) == (name == "v41")
    for row in np.flatnonzero(positions > 128):
        llm.reset_prefix_cache()
        assert check_drafts_at(llm, name, row) == (positions[row] - 1) // 128 * 128
    assert metric(llm, "vllm:external_prefix_cache_hits") >= 128 + 256
    ours = all_logprobs(*generate(llm, [tokens_of(name)], traced(max_tokens=1)))
    assert np.abs(ours - log_softmax(golden_arrays(name)["logits"])).max() < 1e-4


@needs_eight
@pytest.mark.parametrize("name", ["v41", "v32", pytest.param("glm", marks=SHARDS_IN_V41)])
def test_a_mesh_with_masks_and_drafts_gives_the_bits_of_one_device_without(name):
    support.assert_masks_hold_with_drafts(on_a_mesh(name), fresh_llm(name, "float32"))


@needs_eight
@every_family
def test_a_mesh_with_drafts_and_hits_gives_the_bits_of_one_device_without(name):
    """Outputs cross a page, and so a shard, with drafts that stand and then with the head's own."""
    tokens, params = prompt(250), hitting(max_tokens=14)
    (plain,) = generate(fresh_llm(name, "float32"), [tokens], params)
    llm = on_a_mesh(name, stores=[open_store("host:1GiB", 1)])
    with scripted(tokens + plain.outputs[0].token_ids, DRAFTS[name]):
        outputs = generate(llm, [tokens] * 2, params)
    assert metric(llm, "vllm:spec_decode_num_accepted_tokens") >= 2 * DRAFTS[name]
    llm.reset_prefix_cache()
    outputs += generate(llm, [tokens], params)
    for output in outputs:
        assert_same_outputs(output, plain)
    assert outputs[-1].num_cached_tokens == metric(llm, "vllm:external_prefix_cache_hits") == 128
    assert metric(llm, "vllm:prefix_cache_hits") == 128 * (MESHES[name].data == 1)
    assert_idle(llm)


@needs_eight
def test_the_draft_head_s_rows_after_a_hit_are_those_of_a_cold_run():
    """The first of them joins a hidden state that lies on the shard of the page before."""

    def third_page(*prompts):
        llm = on_a_mesh("glm")
        *_, output = (generate(llm, [each], hitting(max_tokens=1))[0] for each in prompts)
        *_, page = llm.engine.scheduler.replicas[0].entry_pages.cached.values()
        words = llm.engine.runner.read_pages(0, Lifetime.ENTRIES, [page])()[0]
        return output.num_cached_tokens, words

    tokens = prompt(385)
    (missed, cold), (hit, warm) = third_page(tokens), third_page([*tokens[:256], 7], [9], tokens)
    assert (missed, hit) == (0, 256)
    np.testing.assert_array_equal(warm, cold)


@pytest.mark.parametrize("step_tokens", [SMALL, 150])
def test_v41_s_decoder_s_tail_changes_no_bit_and_leaves_a_snapshot(step_tokens):
    """In the larger steps, the decoder's own few rows are a neighbour's decodes."""
    prompts, params = [prompt(3, 1), prompt(530)], hitting(max_tokens=12)
    whole = generate(fresh_llm("v41-short", step_tokens=WHOLE, snapshot_tokens=0), prompts, params)
    llm = fresh_llm("v41-short", step_tokens=step_tokens, speculative=DRAFTS["v41"])
    own, upper_row_counts = support.worker(llm), set()
    step = own.programs.step
    own.state = support.all_ones(own.state)

    def watched(*arrays, bucket, upper_rows):
        upper_row_counts.add(upper_rows)
        return step(*arrays, bucket=bucket, upper_rows=upper_rows)

    own.programs = own.programs._replace(step=watched)
    outputs = generate(llm, prompts, params) + generate(llm, prompts[1:], params)
    for output, plain in zip(outputs, [*whole, whole[1]], strict=True):
        assert_same_outputs(output, plain)
    assert metric(llm, "dsv4:decoder_skipped_tokens") == 512 - 128 - 15
    assert outputs[-1].num_cached_tokens == 512
    assert upper_row_counts == ({None} if step_tokens == SMALL else {None, 64})
