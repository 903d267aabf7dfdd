"""The whole-sequence forward agrees with the engine, and every transformation takes it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dsv4_jax import Trace, functional, research
from dsv4_jax.functional import Rounding
from pallas_kernels.formats.rows import Fp8Rows
from tests.compiling import quick_jit
from tests.engine.support import expected, fresh_llm
from tests.goldens import FAMILIES, golden_arrays, golden_folder

TOKENS = expected("mtp", "tokens")[:257]


@functools.cache
def loaded(name="mtp"):
    return functional.load(golden_folder(name))


def test_it_agrees_with_the_engine_when_both_replay_and_where_neither_is_forced():
    llm, source = fresh_llm(traces=True), research.Functional(*loaded())
    own = research.score(llm, [TOKENS], trace=True)
    (trace,), rows = (each.trace for each in own.scores), np.arange(256)[:, None]
    forced = Trace(
        experts={2: np.where(rows > 200, (trace.experts[2] + 1) % 8, -1)},
        picks={1: np.where(rows > 150, np.arange(7), -1)},
    )
    runs = (research.score(x, [TOKENS], trace=True, replay=[forced]) for x in (llm, source))
    found = research.compare(*runs, tolerance=1e-4)
    assert (found.verdict, found.first_layer, found.gap.top1) == ("within tolerance", None, 1)
    assert len(found.layers) == 4
    assert research.compare(own, found.b).first_choice[:4] == (1, "picks", 0, 151)


@pytest.mark.slow
def test_a_batch_has_gradients_that_match_finite_differences_and_train():
    model, params = loaded("dspark")
    batch = expected("dspark", "tokens")[:48].reshape(2, 24)

    def loss(params, experts):
        def forward(tokens, experts):
            return functional.forward(model, params, tokens, experts=experts)

        out = jax.vmap(forward)(batch[:, :-1], experts)
        surprise = optax.softmax_cross_entropy_with_integer_labels(out.logits, batch[:, 1:])
        return surprise.mean(), out.experts

    graded = quick_jit(jax.value_and_grad(loss, has_aux=True))
    free = dict.fromkeys(range(3), np.full((2, 23, 2), -1, np.int32))
    (value, chosen), slopes = graded(params, free)
    size = quick_jit(optax.tree.norm)(slopes)
    # The experts are held, since the loss jumps where a step tips a choice.
    moved = (quick_jit(optax.tree.add_scale)(params, step / size, slopes) for step in (-1e-3, 1e-3))
    lower, higher = (graded(each, jax.device_get(chosen))[0][0] for each in moved)
    assert lower < value < higher
    assert float(higher - lower) / 2e-3 == pytest.approx(float(size), rel=0.02)


@pytest.mark.slow
def test_each_rounding_costs_something_and_all_cost_what_the_publisher_s_do():
    model, params = loaded()
    tokens, exact = expected("mtp", "tokens"), expected("mtp", "exact.logits")

    def distance(switches, tokens=tokens):
        out = quick_jit(functional.forward)(model, params, tokens, rounding=Rounding(*switches))
        return np.sqrt(np.square(out.logits - exact).mean(1))

    assert distance(np.zeros(4, bool)).max() < 1e-4
    assert all(distance(alone).mean() > 1e-3 for alone in np.eye(4, dtype=bool))
    theirs = np.sqrt(np.square(expected("mtp", "rounded.logits") - exact).mean(1))
    assert distance(np.ones(4, bool)).mean() == pytest.approx(theirs.mean(), rel=0.2)

    spoilt = distance(np.zeros(4, bool), np.where(np.arange(len(tokens)) == 9, 256, tokens))
    assert np.isnan(spoilt).tolist() == [position >= 9 for position in range(len(tokens))]


def test_gradients_pass_through_rounding():
    x = jnp.linspace(-3, 3, 128)[None]

    def rounded(x):
        return Rounding(True, True, True, True).of_rows(x, Fp8Rows(128, 64))

    assert (rounded(x) != x).any()
    np.testing.assert_array_equal(jax.grad(lambda x: rounded(x).sum())(x), np.ones_like(x))


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[1, 2]], {}, "jax.vmap"),
        ([0.5], {}, "integer ids"),
        ([1, 2], {"picks": {0: [[0], [0]]}}, "Layer 0 has no picks"),
        ([1, 2], {"experts": {1: [[0, 1, 2]]}}, r"are \[1, 3\], not \[2, 3\]"),
    ],
)
def test_bad_input_is_refused(tokens, options, message):
    with pytest.raises(ValueError, match=message):
        functional.forward(*loaded(), tokens, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_meets_its_golden_and_takes_a_replay(name):
    (model, params), golden = loaded(name), golden_arrays(name)

    def of(kind):
        return {int(key[len(kind) :]): x for key, x in golden.items() if key.startswith(kind)}

    def forward(picks):
        return quick_jit(functional.forward)(model, params, golden["tokens"], picks=picks)

    picks, experts = of("picks_"), of("experts_")
    last = max(picks)
    out = forward({last: np.full_like(picks[last], -1)})
    np.testing.assert_allclose(out.logits, golden["logits"], rtol=0, atol=1e-4)
    np.testing.assert_equal(jax.device_get(out.picks), picks)
    np.testing.assert_equal({layer: np.sort(x) for layer, x in out.experts.items()}, experts)

    forced = np.where(np.arange(len(picks[last]))[:, None] < 100, -1, np.arange(16))
    replayed = forward({last: forced.astype(picks[last].dtype)})
    np.testing.assert_array_equal(replayed.picks[last][100:], forced[100:])
    moved = (replayed.logits != out.logits).any(1)
    assert (moved[:100].any(), moved[100:].all()) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v41", "glm"])
def test_in_each_design_logits_train_all_but_the_indexers_and_the_routers_biases(name):
    model, params = functional.load(golden_folder(name), hf_overrides={"num_hidden_layers": 2})
    batch = golden_arrays(name)["tokens"][:42].reshape(2, 21)

    def loss(params):
        out = jax.vmap(lambda tokens: functional.forward(model, params, tokens))(batch[:, :-1])
        surprise = optax.softmax_cross_entropy_with_integer_labels(out.logits, batch[:, 1:])
        return surprise.mean()

    slopes = quick_jit(jax.grad(loss))(params)
    for path, slope in jax.tree.leaves_with_path(slopes):
        leaf = jax.tree_util.keystr(path)
        assert np.isfinite(slope).all(), leaf
        assert np.any(slope) != leaf.startswith((".indexers", ".moe.routing")), leaf
