"""Helpers for tests that run the engines of `engines.py`."""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM, RequestOutput, SamplingParams
from dsv4_jax.engine import mask_maker
from dsv4_jax.engine.masking import Constraint
from dsv4_jax.parallel.layout import ONE_DEVICE
from dsv4_jax.runtime.hosts import Hosts
from dsv4_jax.runtime.runner import Runner
from dsv4_jax.runtime.worker import Worker
from dsv4_jax.sampling.masks import free_mask, without
from tests.engine.engines import ALWAYS_DRAFTING, DRAFTS, SMALL, WHOLE, Setup, loaded, new_engine

GOLDENS = Path(__file__).parents[1] / "goldens" / "deepseek-v4"
LIKE_GLM = pytest.mark.exhaustive(reason="V3.2 has the layers and pools of GLM, which CI runs")
# The first arguments of `fresh_llm` for the families beside V4.
OTHER_MODELS = [
    pytest.param(("v41-short", "auto"), id="v41", marks=pytest.mark.slow),
    pytest.param(("glm", "auto"), id="glm", marks=pytest.mark.slow),
    pytest.param(("v32", "auto"), id="v32", marks=[pytest.mark.slow, LIKE_GLM]),
]


def worker(llm: LLM) -> Worker:
    return llm.engine.runner.hosts.worker


def fresh_llm(
    name="mtp",
    dtype=None,
    *,
    layout=ONE_DEVICE,
    speculative=0,
    step_tokens=SMALL,
    edit_params=None,
    stores=(),
    **changes,
) -> LLM:
    """A new engine, on weights that are already loaded. `changes` can only shrink its capacity."""
    dtype = dtype or ("auto" if name in ALWAYS_DRAFTING else "float32")
    drafts = DRAFTS[name] if dtype == "auto" and name in ALWAYS_DRAFTING else speculative
    engine = loaded(setup := Setup(name, dtype, layout, drafts)).engine
    old = engine.runner.hosts.worker
    params = edit_params(old.params) if edit_params else old.params
    params = jax.device_put(params, jax.tree.map(lambda x: x.sharding, old.params))
    new = Worker(old.settings, old.model, old.mesh, old.programs, params, old.engram_tables)
    sizes = {"step_tokens": step_tokens, "buckets": (SMALL, WHOLE), "drafts": speculative}
    return new_engine(setup, stores, Runner(Hosts(new), engine.capacity), **sizes | changes)


@functools.cache
def expected(name: str, array: str) -> np.ndarray:
    return np.load(GOLDENS / name / "expected.npz")[array]


def prompt(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(2, 250, length).tolist()


def random_prompts(rng, count: int, longest: int) -> list[list[int]]:
    """Cuts of a few stems, at and around page boundaries, some with a tail of their own."""
    stems, prompts = [prompt(longest, seed) for seed in range(3)], []
    for index in range(count):
        cut = rng.choice([1, 2, 127, 128, 129, 256, 257, 385, rng.randint(1, longest)])
        tail = prompt(rng.choice([0, 0, 3, 130]), seed=10 + index)
        prompts.append((rng.choice(stems)[:cut] + tail)[:longest])
    return prompts


def traced(**options) -> SamplingParams:
    """Asks for every log-probability there is, and runs to `max_tokens`."""
    every = {"logprobs": -1, "prompt_logprobs": -1, "ignore_eos": True, "max_tokens": 4, "seed": 0}
    return SamplingParams(**every | options)


def hitting(**options) -> SamplingParams:
    return traced(prompt_logprobs=None, **options)


def generate(llm: LLM, prompts, params) -> list[RequestOutput]:
    return llm.generate(prompts, params, use_tqdm=False)


def all_logprobs(output: RequestOutput) -> np.ndarray:
    """[tokens - 1, V]: row t is the distribution after tokens 0 to t."""
    return np.stack([row.array for row in output.prompt_logprobs[1:] + output.outputs[0].logprobs])


def assert_same(actual: RequestOutput, plain: RequestOutput) -> None:
    assert [each.token_ids for each in actual.outputs] == [each.token_ids for each in plain.outputs]
    np.testing.assert_array_equal(*(all_logprobs(each).view(np.uint32) for each in (actual, plain)))


def assert_same_outputs(actual: RequestOutput, plain: RequestOutput) -> None:
    """For requests that leave their prompts unscored, so as to be able to hit."""
    for ours, theirs in zip(actual.outputs, plain.outputs, strict=True):
        assert ours.token_ids == theirs.token_ids
        bits = ([row.array.view(np.uint32) for row in each.logprobs] for each in (ours, theirs))
        np.testing.assert_array_equal(*bits)


def metric(llm: LLM, name: str, **labels: str) -> float:
    wanted = (each for each in llm.get_metrics() if each.name == name)
    return sum(each.value for each in wanted if labels.items() <= each.labels.items())


def steps(llm: LLM, bucket: int) -> int:
    return metric(llm, "dsv4:steps", bucket=str(bucket))


@contextlib.contextmanager
def compilations():
    """Collects an event for each program that is compiled, or read from the persistent cache."""
    events = []

    def listener(event, seconds, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        jax.jit(lambda: 0)()
        assert events.pop()  # the listener does hear
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@contextlib.contextmanager
def after_drafting(edit):
    """`edit(worker, lengths, last_tokens)` may change the last of these, before the step.

    The length is -1 in each slot for which nothing was drafted.
    """
    propose = Worker.propose

    @functools.wraps(propose)
    def edited(self, slots, least_chance):
        propose(self, slots, least_chance)
        state, by_replica = self.state, (len(least_chance), -1)
        lengths, last = np.array(state.lengths), np.array(state.last_tokens)
        for own, drafted in zip(
            lengths.reshape(by_replica), slots.reshape(by_replica), strict=True
        ):
            own[~np.isin(np.arange(len(own)), drafted)] = -1
        edit(self, lengths, last)
        self.state = state.replace(last_tokens=jax.device_put(last, state.last_tokens.sharding))
        return jnp.asarray(last[:, 1:])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "propose", edited)
        yield


def scripted(truth, accepted):
    """Of the drafts after each position of `truth`, the first `accepted` are true."""

    def edit(worker, lengths, last):
        for slot, length in enumerate(lengths):
            for i, token in enumerate(truth[length + 1 :][: last.shape[1] - 1]):
                last[slot, 1 + i] = token ^ (i >= accepted)

    return after_drafting(edit)


@dataclass
class Rising:
    """A guide for engines with no tokenizer. It allows the three ids that follow the last token."""

    vocab_size: int
    last: int = 0

    @property
    def mask(self):
        banned = [
            token for token in range(self.vocab_size) if not 0 < (token - self.last) % 200 < 4
        ]
        return without(free_mask(self.vocab_size), banned)

    def copy(self):
        return replace(self)

    def advance(self, token):
        self.last = token


def generate_rising(llm: LLM, prompts, outputs: int) -> list[RequestOutput]:
    """Holds every prompt but the last to `Rising`, and returns processed log-probabilities."""
    params = hitting(max_tokens=outputs, presence_penalty=1, logprobs_mode="processed_logprobs")
    requests = llm._prepare(prompts, params)
    for (choice,) in (request.choices for request in requests[:-1]):
        choice.constraint = Constraint(None, [Rising(llm.engine.config.vocab_size)], None)
        choice.sequence.masked, choice.inputs.masks = True, [choice.constraint.first_mask]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mask_maker, "GRACE_SECONDS", 60)  # however busy the machine is
        list(llm.engine.run(requests))
    return [request.output() for request in requests]


def assert_masks_hold_with_drafts(llm: LLM, plain_llm: LLM) -> None:
    """Two guided requests and a free one cross a page, with drafts that stand and fall."""
    prompts = [prompt(120)] * 3
    plain = generate_rising(plain_llm, prompts, 14)
    guided, free = (each.outputs[0].token_ids for each in plain[1:])
    assert set(np.diff(guided) % 200) <= {1, 2, 3} < {1, 2, 3, *np.diff(free) % 200}
    with scripted(prompts[0] + guided, 2):
        for ours, theirs in zip(generate_rising(llm, prompts, 14), plain, strict=True):
            assert_same_outputs(ours, theirs)
    assert metric(llm, "vllm:spec_decode_num_accepted_tokens") >= 2 * 8
    assert_idle(llm)


def all_ones(state):
    """All bits set is NaN in every float format, and -1 in every table."""

    def filled(array):
        ones = np.full(array.nbytes, 1 if array.dtype == bool else 255, np.uint8)
        return jnp.array(ones.view(array.dtype).reshape(array.shape), device=array.sharding)

    return jax.tree.map(filled, state)


def assert_idle(llm: LLM) -> None:
    scheduler = llm.engine.scheduler
    assert scheduler.counts == (0, 0)
    for replica in scheduler.replicas:
        assert not replica.finishing
        for allocator in (replica.slots, replica.entry_pages, replica.window_pages):
            assert allocator.free == allocator.size
