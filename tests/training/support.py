"""Master weights of the tiny checkpoints, and ways to change and compare them."""

import functools

import jax
import numpy as np

from dsv4_jax import functional
from tests.goldens import golden_folder


@functools.cache
def loaded(name, **options):
    return functional.load(golden_folder(name), **options)


def nudged(params, size=0.05):
    """Each weight times 1 + noise, where the weight lies."""
    rng = np.random.default_rng(0)

    def nudge(x):
        noise = size * rng.standard_normal(x.shape, np.float32)
        return jax.device_put(np.asarray(x) * (1 + noise), x.sharding)

    return jax.tree.map(nudge, params)


def named(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(x) for path, x in leaves}


def packed(sequences):
    """Tokens and segment ids. Ids recur, since only a change of id counts."""
    lengths = [len(each) for each in sequences]
    return np.concatenate(sequences), np.repeat(np.arange(len(sequences)) % 2, lengths)


def engine_scores(llm, sequences):
    """What `token_logprobs` must give for the sequences, packed."""
    longer = [each for each in sequences if len(each) > 1]
    scores = iter(llm.score([x[:1] for x in longer], [x[1:] for x in longer], use_tqdm=False))
    parts = [[0, *(next(scores).logprobs if len(each) > 1 else ())] for each in sequences]
    return np.concatenate(parts).astype(np.float32)[1:]


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint32), expected.view(np.uint32))


def distances(actual, expected):
    """Each leaf's distance from `expected`, as a share of that leaf's norm, if it has one."""
    actual, norm = named(actual), np.linalg.norm
    return {name: norm(actual[name] - x) / (norm(x) or 1) for name, x in named(expected).items()}


def assert_close(actual, expected, tolerance):
    found = distances(actual, expected)
    assert {name: x for name, x in found.items() if not x < tolerance} == {}
