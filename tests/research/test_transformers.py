"""transformers as a source, on `nano`. The notebooks compare it with the engine."""

import importlib.util

import jax
import numpy as np
import pytest

from dsv4_jax import Trace, research
from dsv4_jax.research import tasks
from tests.goldens import golden_arrays, golden_folder

pytestmark = [
    pytest.mark.notebooks,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
]


@pytest.fixture(scope="module")
def theirs():
    return research.Transformers("nano")


def test_it_replays_as_the_functional_model_does(theirs):
    prompts = [tasks.held_out_recalls(1, length=200)[0].question]
    own = research.score(theirs, prompts, trace="choices")
    (trace,), rows = (x.trace for x in own.scores), np.arange(len(own.samples[0]) - 1)[:, None]
    forced = Trace(
        experts={2: np.where(rows > 100, (trace.experts[2] + 1) % 8, -1)},
        picks={3: np.where(rows > 50, np.arange(7), -1)},
    )
    sides = theirs, "functional:nano"
    found = research.compare(
        *(research.score(x, prompts, trace=True, replay=[forced]) for x in sides)
    )
    assert (found.verdict, found.first_layer, len(found.layers)) == ("within tolerance", None, 5)
    assert research.compare(own, found.a).first_choice[:4] == (2, "experts", 0, 101)


@pytest.mark.parametrize("name", ["glm", "v32"])
def test_it_traces_and_replays_the_latent_models_as_the_functional_model_does(name):
    folder, golden = golden_folder(name), golden_arrays(name)
    prompts, rows = [golden["tokens"][:257].tolist()], np.arange(256)[:, None]
    forced = Trace(
        experts={2: np.where(rows > 200, (golden["experts_2"][:256] + 1) % 8, -1)},
        picks={1: np.where(rows > 150, np.arange(7), -1)},
    )
    sides = f"transformers:{folder}", f"functional:{folder}"
    runs = [research.score(x, prompts, trace=True, replay=[forced]) for x in sides]
    found = research.compare(*runs, tolerance=1e-4)
    assert (found.verdict, found.first_layer) == ("within tolerance", None)
    theirs, ours = (jax.tree.map(np.shape, vars(run.scores[0].trace)) for run in runs)
    assert theirs == ours


def test_it_traces_a_prompt_too_short_for_an_entry(theirs):
    (score,) = research.score(theirs, [[5, 6]], trace=True).scores
    assert score.trace.picks[1].tolist() == [[-1] * 64]


def test_it_answers_sums(theirs):
    evaluation = research.evaluate(theirs, limit=2, num_fewshot=1)
    assert [(each.strict, each.truncated) for each in evaluation.marked] == [(True, False)] * 2
    assert not any("Question" in each.reply for each in evaluation.marked)
    assert research.evaluate(theirs, limit=1, num_fewshot=1, max_tokens=3).marked[0].truncated


def test_a_bad_id_is_refused(theirs):
    with pytest.raises(ValueError, match="token id 1024"):
        research.score(theirs, [[5, 1024]])
