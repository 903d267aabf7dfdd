from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint.masters.params import expand
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.model import embedding, sequence
from tests.compiling import quick_jit

GOLDENS = Path(__file__).parents[1] / "goldens" / "deepseek-v4"


@cache
def load(name):
    checkpoint = open_checkpoint(str(GOLDENS / name))
    params = quick_jit(expand)(checkpoint.load(jnp.float32, progress=False))
    expected = np.load(GOLDENS / name / "expected.npz")
    return sequence.sequence_model(checkpoint.config), params, expected


def run(model, params, tokens):
    with jax.default_matmul_precision("highest"):
        streams, traces = sequence.forward(
            model, params, embedding.embed(model, params, tokens), tokens
        )
        return embedding.logits(model, params, streams), traces


@pytest.mark.parametrize("name", ["mtp", "dspark"])
def test_logits_and_choices_match_the_golden(name):
    model, params, expected = load(name)
    logits, traces = quick_jit(partial(run, model))(params, expected["tokens"])

    np.testing.assert_allclose(logits, expected["exact.logits"], rtol=0, atol=1e-4)
    for layer, (experts, indexing, _) in enumerate(traces):
        np.testing.assert_array_equal(np.sort(experts), expected[f"exact.experts.{layer}"])
        assert (indexing is not None) == (f"exact.index.{layer}" in expected)
        if indexing:
            picks = expected[f"exact.index.{layer}"]
            marked = (picks[..., None] == np.arange(indexing.picked.shape[1])).any(1)
            np.testing.assert_array_equal(indexing.picked, marked)


@pytest.mark.slow
def test_logits_train_the_backbone_and_scores_train_the_indexers_alone():
    model, params, expected = load("dspark")
    tokens = expected["tokens"][:150]  # past one ratio-128 entry, and no whole number of groups

    def loss(params, of_logits, of_scores):
        logits, traces = run(model, params, tokens)
        surprise = -jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]].mean()
        scores = sum(trace.indexing.scores.mean() for trace in traces if trace.indexing)
        return of_logits * surprise + of_scores * scores

    gradient = quick_jit(jax.grad(loss, allow_int=True))

    def moved_by(*shares):
        leaves = jax.tree.leaves_with_path(gradient(params, *shares))
        slopes = {jax.tree_util.keystr(path): x for path, x in leaves if x.dtype == jnp.float32}
        assert all(np.isfinite(x).all() for x in slopes.values())
        return {name for name, x in slopes.items() if np.any(x)}

    names = {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)}
    indexers = {name for name in names if name.startswith(".indexers")}
    only_choose = {name for name in names if name.startswith(".moe.routing")}
    assert moved_by(1.0, 0.0) == names - indexers - only_choose
    assert moved_by(0.0, 1.0) == indexers
