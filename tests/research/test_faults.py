"""`compare` tells a sound trainer from a faulty one, and names the fault's layer, on `nano`."""

from dataclasses import replace

import numpy as np
import pytest

from dsv4_jax import LLM, functional, research
from dsv4_jax.research.arithmetic import Arithmetic
from dsv4_jax.research.samples import PROSE
from serving.cli import main
from tests.research.toys import TOKENIZER

pytestmark = pytest.mark.slow

PROMPTS = [TOKENIZER.encode(PROSE)[:257]]


@pytest.fixture(scope="module")
def engine():
    with LLM("nano", enable_traces=True, max_num_batched_tokens=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def sampler(engine):
    return research.score(engine, PROMPTS, trace=True)


@pytest.fixture(scope="module")
def nano():
    return functional.load("nano")


def trainer(model, params):
    return research.score(research.Functional(model, params), PROMPTS, trace=True)


def scaled(params, path, layer, factor):
    """Multiplies one layer of the array at `path`, such as "moe.down.values"."""
    name, _, rest = path.partition(".")
    part = getattr(params, name)
    part = scaled(part, rest, layer, factor) if rest else part.at[layer].multiply(factor)
    return params.replace(**{name: part})


def with_rotary_base(model, layers, theta):
    changed = (
        replace(layer, rotary=replace(layer.rotary, theta=theta)) if index in layers else layer
        for index, layer in enumerate(model.config.layers)
    )
    return replace(model, config=replace(model.config, layers=tuple(changed)))


@pytest.mark.parametrize("replay", [False, True])
def test_a_sound_trainer_is_within_rounding(sampler, nano, replay):
    found = research.compare(sampler, research.Functional(*nano), trace=True, replay=replay)
    assert (found.verdict, found.first_layer, found.fault) == ("within rounding", None, None)
    assert found.gap.max > 0.1
    assert "layer 0" not in str(found)


LATER = pytest.mark.exhaustive(reason="CI plants a wrong base in the first layer")


@pytest.mark.parametrize(
    ("layers", "theta"), [([0], 160_000.0), pytest.param([1, 2, 3, 4], 10_000.0, marks=LATER)]
)
def test_a_wrong_rotary_base_is_a_fault_of_the_first_layer_that_has_it(
    sampler, nano, layers, theta
):
    found = research.compare(sampler, trainer(with_rotary_base(nano[0], layers, theta), nano[1]))
    assert (found.verdict, found.first_layer) == ("different", layers[0])
    assert f"The fault is in layer {layers[0]}: what it adds" in str(found)


@pytest.mark.parametrize(
    ("path", "index", "factor", "fault"),
    [
        *(("moe.shared_down.values", layer, 0, (layer, "output")) for layer in range(5)),
        ("attention.kv_gain", 2, 1.2, (2, "output")),
        ("attention.output_up.values", 3, 2, (3, "output")),
        ("moe.routing.bias", 3, 0, (3, "experts")),
        ("head.values", 0, 1.1, (None, "temperature")),
    ],
)
def test_a_fault_is_named_although_every_layer_differs(sampler, nano, path, index, factor, fault):
    faulty = trainer(nano[0], scaled(nano[1], path, index, factor))
    for found in (research.compare(sampler, faulty), research.compare(faulty, sampler)):
        assert (found.verdict, found.fault[:2]) == ("different", fault)
        assert found.layers[0].hidden_rms > 0.01


@pytest.mark.parametrize(("others", "fault"), [(1, None), (32, (3, "picks"))])
def test_a_few_other_picks_are_rounding_and_many_are_a_fault(sampler, nano, others, fault):
    sound = trainer(*nano)
    picks = sound.scores[0].trace.picks
    picks[3] = np.where((picks[3] >= 0) & (picks[3] < others), picks[3] + 1000, picks[3])
    picks[3][:128] = sampler.scores[0].trace.picks[3][:128]
    found = research.compare(sampler, sound).fault
    assert (found and found[:2]) == fault


def test_a_file_keeps_its_precision_and_one_that_has_none_can_be_told(sampler, nano, tmp_path):
    def verdict(*flags):
        command = ["compare", f"{tmp_path}/a.jsonl", f"{tmp_path}/b.jsonl", "--no-report"]
        try:
            return main([*command, *flags])
        except SystemExit as exit:
            return exit.code

    replace(trainer(*nano), arithmetic=Arithmetic()).save(tmp_path / "b.jsonl")
    sampler.save(tmp_path / "a.jsonl")
    assert verdict() == 0
    replace(sampler, arithmetic=Arithmetic()).save(tmp_path / "a.jsonl", overwrite=True)
    assert (verdict(), verdict("--precision=fp8")) == (1, 0)
    found = research.compare(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    assert (found.precision, "give the precision as fp8" in str(found)) == ("bfloat16", True)


def test_sides_that_round_alike_or_not_at_all_are_allowed_no_rounding(engine, sampler, nano):
    model, params = nano
    small = scaled(params, "attention.sinks", 0, 1.1)
    engine.update_weights({"layers.0.attn.attn_sink": small.attention.sinks[0]})
    pairs = (sampler, engine), (trainer(model, params), trainer(model, small))
    for found in (research.compare(*pair, trace=True, repeats=1) for pair in pairs):
        assert (found.verdict, found.first_layer, found.precision) == ("different", 0, None)
