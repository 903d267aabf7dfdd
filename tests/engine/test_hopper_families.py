"""V4.1 and GLM-5.2 on the Mosaic GPU kernels: each kind of layer, at the released widths."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM
from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime
from dsv4_jax.cache.pools import PageTables, describe_pools, pool_shapes
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.model.embedding import logits
from dsv4_jax.model.layer import Rows
from dsv4_jax.model.model import Model
from dsv4_jax.model.step import forward
from dsv4_jax.research.probe import cases
from dsv4_jax.research.probe.rig import Rig
from pallas_kernels.ops import Ops

pytestmark = pytest.mark.gpu

SMALL = {"n_routed_experts": 16, "vocab_size": 2048}
V41 = SMALL | {
    "num_hidden_layers": 5,
    "compress_ratios": [2, 2, 1, 1, 1],
    "kv_source_layer_ids": [0, 2],
    "index_source_layer_ids": [0, 2, 4],
    "candidate_source_layer_id": 2,
    "engram_layer_ids": [1],
}
V41_DRAFTS = {
    "dspark_target_layer_ids": [2, 3, 4],
    "dspark_noise_token_id": 7,
    "dspark_n_routed_experts": 8,
}
GLM = SMALL | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "indexer_types": ["full", "shared", "full"],
    "eos_token_id": 1,
}
CUTS = {"deepseek-v4.1-flash": V41, "glm-5.2-fp8": GLM, "glm-5.2-nvfp4": GLM}
ROWS, STEPS = 512, 40  # the last step starts at 19,968, where candidates drop a sixth of the keys


@functools.partial(jax.jit, static_argnames="model", donate_argnames="pools")
def step(model, params, pools, tables, rows):
    out = forward(model, params, pools, tables, rows)
    return out.pools, logits(model, params, out.streams), [each.picks for each in out.choices]


def rms(x):
    return float(np.sqrt(np.square(x).mean()))


@pytest.mark.parametrize("preset", CUTS)
def test_beyond_16k_the_kernels_are_as_near_to_float32_as_the_reference_ops(preset, capsys):
    """The kernels fill the pools. From those, each of the three computes the last 512 tokens."""
    checkpoint = open_checkpoint(preset, load_format="dummy", hf_overrides=CUTS[preset])
    config, params, engram = (
        checkpoint.config,
        checkpoint.load(jnp.bfloat16),
        checkpoint.engram_tables(None),
    )
    kernels = HOPPER.model(config)
    rounded, exact = (Model(config, dtype, Ops()) for dtype in (jnp.bfloat16, jnp.float32))
    assert not {*vars(kernels.ops).values()} & {*vars(Ops()).values()}

    tokens, pages = (
        np.random.default_rng(0).integers(2048, size=ROWS * STEPS),
        ROWS * STEPS // PAGE_TOKENS,
    )
    tables, specs = (
        PageTables(*[np.arange(pages)[None, ::-1]] * 2),
        describe_pools(config, jnp.bfloat16),
    )
    units = dict.fromkeys(Lifetime, pages) | {Lifetime.SLOT: 1}

    def rows(index):
        position = index * ROWS + np.arange(ROWS)
        earlier = position[:, None] - np.arange(4)
        engram_rows = engram and engram.rows(np.where(earlier < 0, -1, tokens[earlier]))
        return Rows(tokens[position], 0 * position, position, engram_rows=engram_rows)

    def own_pools(model, pools):
        if model is exact:
            return {name: specs[name].format.unpack(jnp.copy(pool)) for name, pool in pools.items()}
        return jax.tree.map(jnp.copy, pools)

    pools = {name: jnp.zeros(x.shape, x.dtype) for name, x in pool_shapes(specs, units).items()}

    def compiled(model):
        return step.lower(model, params, own_pools(model, pools), tables, rows(0)).compile()

    with ThreadPoolExecutor() as threads:
        steps = dict(
            zip(models := (kernels, rounded, exact), threads.map(compiled, models), strict=True)
        )
    for index in range(STEPS - 1):
        pools, *_ = steps[kernels](params, pools, tables, rows(index))
    ours, reference, truth = (
        jax.device_get(program(params, own_pools(model, pools), tables, rows(STEPS - 1))[1:])
        for model, program in steps.items()
    )

    def lost_picks(run):
        pairs = [pair for pair in zip(run[1], truth[1], strict=True) if pair[0] is not None]
        return np.mean(
            [
                np.isin(b, a, invert=True).mean()
                for pair in pairs
                for a, b in zip(*pair, strict=True)
            ]
        )

    distances = [rms(run[0] - truth[0]) for run in (ours, reference)]
    losses = [lost_picks(run) for run in (ours, reference)]
    with capsys.disabled():
        print(f"\n{preset} from float32, kernels and reference: RMS {distances}, picks {losses}")
    assert 0.5 < rms(truth[0]) < 2
    assert distances[0] <= 1.5 * distances[1] < 0.3
    assert losses[0] <= 1.5 * losses[1] < 0.5


@pytest.mark.parametrize(
    ("preset", "overrides", "method"),
    [("deepseek-v4.1-flash", V41 | V41_DRAFTS, "dspark"), ("glm-5.2-fp8", GLM, "mtp")],
    ids=["v41", "glm"],
)
def test_the_probe_finds_no_differing_bit_up_to_32k(preset, overrides, method, capsys):
    llm = LLM(
        preset,
        load_format="dummy",
        hf_overrides=overrides,
        speculative_config={"method": method, "num_speculative_tokens": 3},
        max_model_len=33792,
        max_num_seqs=8,
        max_num_batched_tokens=4096,
        num_gpu_blocks_override=1024,
    )
    rig = Rig(llm, longest=None, salt="test")
    llm.engine.runner.compile_steps(rig.capacity.buckets)
    found = {}
    for finding in cases.within_one_process(rig, ["host:4GiB"]):
        found[finding.case] = finding.verdict
        with capsys.disabled():
            print(preset, finding.case, finding.verdict)
    assert len(rig.prompts[-1]) == 32769
    assert set(found.values()) == {"pass"}, found
