"""`dsv4 probe` passes on the engine, fails on planted faults, and admits what it did not reach."""

import dataclasses
import functools
import json

import jax.numpy as jnp
import pytest

from dsv4_jax.research import probe
from dsv4_jax.research.probe import cases
from dsv4_jax.research.probe.reference import Reference
from dsv4_jax.research.probe.rig import Rig
from dsv4_jax.runtime import numerics
from dsv4_jax.runtime.worker import Worker
from dsv4_jax.scheduler import prefix_cache
from serving.cli import main
from tests.engine.engines import DRAFTS, PAGES, SLOTS, SMALL, WHOLE
from tests.engine.support import LIKE_GLM, fresh_llm
from tests.goldens import golden_folder
from tests.parallel.meshes import MIXED, needs_eight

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
        streams, *rest = programs.take_tile(result, picks)
        if len(result.streams) == WHOLE:
            streams = streams.at[..., 0].set(jnp.nextafter(streams[..., 0], jnp.inf))
        return streams, *rest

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
    finding = probe.Finding("planted", [1], 1, differing_bits=int(case == "FAIL"), reached=False)
    monkeypatch.setattr(probe, "probe", lambda *arguments, **keywords: [finding])
    with pytest.raises(SystemExit, match="1"):
        main(["probe"])
    assert case in capsys.readouterr().out


def test_a_prompt_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="max_model_len, 768"):
        Rig(fresh_llm(), longest=768, salt="test")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A file with one device's reading."""
    Reference.of(small_rig(), "").save(
        file := tmp_path_factory.mktemp("probe") / "one.jsonl", False
    )
    return file


@needs_eight
@pytest.mark.slow
def test_a_mesh_passes_against_one_device_s_reading_and_pages(saved, tmp_path):
    one, tier = small_rig(), f"dir:{tmp_path}"
    list(cases.hits(one, [tier]))
    mesh = Rig(fresh_llm(layout=MIXED, step_tokens=200, buckets=(208,)), longest=133, salt="test")
    (reference := Reference.load(saved)).check(mesh)
    tiers = None, tier, f"dir:{tmp_path}/empty"
    findings = [cases.against(mesh, "", reference.readings, each) for each in tiers]
    assert [each.verdict for each in findings] == ["pass", "pass", "NOT REACHED"]
    assert findings[0].lengths == [1, 5, 129]


@pytest.mark.parametrize("array", ["chosen", "rows"])
def test_one_other_bit_in_a_saved_reading_fails(saved, array):
    *readings, last = Reference.load(saved).readings
    (changed := getattr(last, array).copy())[0, 1] ^= 1
    readings.append(dataclasses.replace(last, **{array: changed}))
    assert cases.against(small_rig(), "", readings).differing_bits == 1


def test_a_reading_that_promises_other_bits_is_refused_with_the_reason(saved, monkeypatch):
    def assert_refused(rig, reason):
        with pytest.raises(ValueError, match=f"one.jsonl and this run differ in their {reason}"):
            Reference.load(saved).check(rig)

    assert_refused(small_rig(name="dspark"), "model")
    assert_refused(small_rig(dtype="auto"), "dtype: 'float32' there, and 'bfloat16' here")
    swapped = small_rig(edit_params=lambda x: x.replace(ffn_connection=x.attention_connection))
    assert_refused(swapped, "weights")
    monkeypatch.setattr(numerics, "source_digest", lambda: "later")
    assert_refused(small_rig(), "version of dsv4-jax")
    monkeypatch.setattr(numerics, "_device_kind", lambda device: "NVIDIA H200")
    assert_refused(small_rig(), "kind of device")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda head, *rest: [head | {"version": 2}, *rest], "this release reads to 1"),
        (lambda head, *rest: [head | {"format": "dsv4-scores"}], "a record of dsv4-scores"),
        (lambda head, *rest: rest, "no reading that `dsv4 probe --save` wrote"),
        (lambda *records: records[:-1], "has 2 of its 3 prompts"),
        (lambda *records: [*records[:-1], records[-1] | {"tokens": [5]}], "do not fit its tokens"),
        (lambda *records: [*records[:-1], []], "is damaged"),
    ],
)
def test_a_bad_file_is_refused_before_a_model_loads(saved, tmp_path, capsys, edit, message):
    records = edit(*map(json.loads, saved.read_text().splitlines()))
    (tmp_path / "bad.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(["probe", "--model=/missing", f"--against={tmp_path / 'bad.jsonl'}"]) == 2
    assert message in capsys.readouterr().err


def test_a_reading_is_not_saved_over_a_file(saved, capsys):
    assert main(["probe", "--model=/missing", f"--save={saved}"]) == 2
    assert "exists" in capsys.readouterr().err


def test_a_model_that_one_device_cannot_run_is_an_error_only_if_that_was_asked(monkeypatch, caplog):
    monkeypatch.setattr(probe, "_apart", lambda call: call())
    arguments = {"model": "/missing", "tensor_parallel_size": 2}, None, "", ""
    assert probe._on_one_device(*arguments, required=False) is None
    assert "not compared with one device" in caplog.text
    with pytest.raises(ValueError, match="One device cannot run this"):
        probe._on_one_device(*arguments, required=True)


@needs_eight
@pytest.mark.slow
@pytest.mark.exhaustive(reason="CI compares a mesh with one device's reading in one process")
def test_the_command_compares_a_mesh_with_one_device_and_with_its_saved_reading(tmp_path, capsys):
    flags = f"probe --model={golden_folder('sparse')} --max-prompt-len=257 --max-num-seqs={SLOTS}"
    flags += f" --num-gpu-blocks-override={PAGES} --max-num-batched-tokens=16 --no-second-process"
    assert main([*flags.split(), f"--save={tmp_path}/one.jsonl"]) == 0
    mesh = "--decode-context-parallel-size=2", "--one-device", f"--against={tmp_path}/one.jsonl"
    assert main([*flags.split(), *mesh]) == 0
    last = [row[:40].strip() for row in capsys.readouterr().out.splitlines()[-4:-1]]
    assert last == [
        "against one device",
        "a hit on one device's pages",
        "against the saved reading",
    ]
