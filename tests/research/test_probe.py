"""`dsv4 probe` passes on the engine, fails on planted faults, and admits what it did not reach."""

import functools

import jax.numpy as jnp
import pytest

from dsv4_jax.research.probe import cases
from dsv4_jax.research.probe.rig import Rig
from dsv4_jax.runtime.worker import Worker
from dsv4_jax.scheduler import prefix_cache
from serving.cli import main
from tests.engine.engines import DRAFTS, PAGES, SLOTS, SMALL, WHOLE
from tests.engine.support import LIKE_GLM, fresh_llm
from tests.goldens import golden_folder

ALL_LAYERS = pytest.mark.exhaustive(reason="CI runs the command on the layers that have an indexer")
BY_THE_COMMAND = pytest.mark.exhaustive(
    reason="CI probes a rounded model's traced step by the command"
)
LIKE_THE_TAIL = pytest.mark.exhaustive(reason="CI runs the one case that only V4.1 has")


def verdicts(findings):
    return {finding.case: finding.verdict for finding in findings}


def small_rig(**changes):
    rig = Rig(fresh_llm(step_tokens=WHOLE, **changes), longest=133, salt="test")
    rig.prompts = [tokens for tokens in rig.prompts if len(tokens) in (1, 5, 129)]
    return rig


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sparse", "auto"), *(pytest.param("mtp", x, marks=ALL_LAYERS) for x in ("auto", "float32"))],
)
def test_the_command_finds_no_differing_bit(capsys, name, dtype):
    flags = {"model": golden_folder(name), "dtype": dtype, "max-prompt-len": 133}
    flags |= {"max-num-seqs": SLOTS, "num-gpu-blocks-override": PAGES}
    flags |= {"max-num-batched-tokens": 64 if name == "sparse" else WHOLE}
    assert main(["probe", "--enable-traces", *(f"--{key}={x}" for key, x in flags.items())]) == 0
    lengths, _, *table, summary = capsys.readouterr().out.splitlines()
    past_a_step = " 65" * (name == "sparse")
    assert lengths == f"Prompt lengths: 1 2 3 4 5{past_a_step} 127 128 129 133"
    assert all(row.split()[-2:] == ["0", "pass"] for row in table)
    assert summary == f"{len(table)} of {len(table)} cases pass."
    assert any("trace" in row for row in table)
    assert sum("second process" in row for row in table) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["glm", pytest.param("v41-short", marks=LIKE_THE_TAIL), pytest.param("v32", marks=LIKE_GLM)],
)
def test_every_case_passes_on_the_other_families(name):
    llm = fresh_llm(name, speculative=DRAFTS[name], step_tokens=WHOLE)
    found = verdicts(cases.within_one_process(Rig(llm, longest=513, salt="test"), ["host:1GiB"]))
    assert set(found.values()) == {"pass"}, found
    assert "with drafts" in found
    assert ("with the upper layers skipped" in found) == (name == "v41-short")


@pytest.mark.slow
@pytest.mark.parametrize(("longest", "verdict"), [(513, "pass"), (129, "NOT REACHED")])
def test_v41_s_decoder_s_tail_passes_if_a_prompt_is_long_enough_to_skip(longest, verdict):
    rig = Rig(fresh_llm("v41-short", step_tokens=WHOLE), longest=longest, salt="test")
    rig.prompts = [rig.prompts[0], rig.prompts[-1]]
    assert cases.skipping_upper_layers(rig).verdict == verdict


def test_a_hit_that_forgets_the_compressor_s_overlap_fails(monkeypatch):
    rig, resume = small_rig(), Worker.resume

    @functools.wraps(resume)
    def forgetful(self, *arguments):
        resume(self, *arguments)
        tails = {name: pool * 0 for name, pool in self.state.pools.items() if "tails" in name}
        self.state = self.state.replace(pools=self.state.pools | tails)

    monkeypatch.setattr(Worker, "resume", forgetful)
    assert verdicts(cases.hits(rig, ["host:1GiB"])) == {
        "a miss": "pass",
        "a hit on the device": "FAIL",
        "a hit from the host tier": "FAIL",
    }


def test_a_last_bit_that_depends_on_the_bucket_fails():
    rig = small_rig()
    own = rig.engine().runner.hosts.worker
    programs = own.programs

    def take_tile(result, picks):
        streams, tokens = programs.take_tile(result, picks)
        if len(result.streams) == WHOLE:
            streams = streams.at[..., 0].set(jnp.nextafter(streams[..., 0], jnp.inf))
        return streams, tokens

    own.programs = programs._replace(take_tile=take_tile)
    findings = [cases.in_bucket(rig, bucket) for bucket in (SMALL, WHOLE)]
    assert [finding.verdict for finding in findings] == ["FAIL", "FAIL"]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("auto", marks=BY_THE_COMMAND)])
def test_a_traced_step_passes_unless_it_moves_a_bit(dtype):
    rig = small_rig(dtype=dtype, traces=True)
    assert [finding.verdict for finding in cases.with_traces(rig)] == ["pass"] * 3
    own = rig.engine().runner.hosts.worker
    programs = own.programs

    def step(*arrays, **static):
        state, result = programs.step(*arrays, **static)
        moved = jnp.nextafter(result.streams, jnp.inf) if result.layers else result.streams
        return state, result._replace(streams=moved)

    own.programs = programs._replace(step=step)
    assert [finding.verdict for finding in cases.with_traces(rig)] == ["FAIL"] * 3


def test_a_cache_that_never_hits_is_not_a_pass(monkeypatch):
    monkeypatch.setattr(prefix_cache.PrefixCache, "_reusable", lambda self, sequence: [])
    rig = small_rig()
    found = verdicts([*cases.hits(rig, ["host:1GiB"]), cases.preempted(rig, caching=True)])
    assert list(found.values()) == ["pass", *["NOT REACHED"] * 3]


def test_one_slot_does_not_reach_a_batch():
    assert cases.batched(small_rig(slots=1)).verdict == "NOT REACHED"


@pytest.mark.parametrize("case", ["FAIL", "NOT REACHED"])
def test_the_command_exits_with_1_unless_every_case_passes(monkeypatch, capsys, case):
    from dsv4_jax.research import probe

    finding = probe.Finding("planted", [1], 1, differing_bits=int(case == "FAIL"), reached=False)
    monkeypatch.setattr(probe, "probe", lambda *arguments, **keywords: [finding])
    with pytest.raises(SystemExit, match="1"):
        main(["probe"])
    assert case in capsys.readouterr().out


def test_a_prompt_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="max_model_len, 768"):
        Rig(fresh_llm(), longest=768, salt="test")
