"""Puts large random checkpoints through the real loader, on a Hopper GPU that nothing else uses.

Usage: python -m scripts.check_offloading whole|cut FOLDER

`whole` writes all of V4-Flash as sparse files, loads it with no flags, and reads experts back from
wherever decoding has moved them. It needs 128 GiB of host memory and 15 GB of disk. `cut` writes
27 GB without holes, and compares the log-probabilities of offloaded and resident experts.
"""

import resource
import sys
from pathlib import Path

import jax
import numpy as np

from dsv4_jax import LLM, SamplingParams
from dsv4_jax.bench.loading import DENSE_CUT, PRESET
from dsv4_jax.bench.synthetic import write_random_checkpoint
from dsv4_jax.bench.workload import compile_for
from dsv4_jax.checkpoint.files import read_header
from dsv4_jax.runtime.runner import worker_of
from pallas_kernels.formats.weights import Tiled

LAYERS, EXPERTS, WRITTEN_A_LAYER = 43, 256, 8
MATRICES = ("w1", "w3"), ("w2",)
REPLY = SamplingParams(max_tokens=48, ignore_eos=True, seed=0, logprobs=-1)


def check_whole(folder: Path) -> None:
    rng = np.random.default_rng(0)
    drawn = [rng.permutation(EXPERTS)[: WRITTEN_A_LAYER + 1].tolist() for _ in range(LAYERS)]
    written = {(layer, expert) for layer, own in enumerate(drawn) for expert in own[1:]}
    holes = {(layer, own[0]) for layer, own in enumerate(drawn)}
    write_random_checkpoint(folder, PRESET, {}, experts=written)
    llm = LLM(folder)
    _logprobs(llm)

    tensors = {x.name: x for file in folder.glob("*.safetensors") for x in read_header(file)}
    pack, store = jax.jit(Tiled.pack_fp4), worker_of(llm.engine.runner).experts
    with store.by_device() as devices:
        (held,) = devices.values()
        for layer, expert in sorted(written | holes):
            for matrix, parts in enumerate(MATRICES):
                owners = [f"layers.{layer}.ffn.experts.{expert}.{part}." for part in parts]
                codes, scales = (
                    np.concatenate([tensors[x + suffix].read() for x in owners]).view(np.uint8)
                    for suffix in ("weight", "scale")
                )
                found = np.asarray(held.read(matrix, layer, expert).words)[0, 0]
                np.testing.assert_array_equal(found, pack(codes, scales).words)
                assert found.any() == ((layer, expert) in written)
        locations = np.array([held.expert_map[each] for each in written])
        moved = (locations != [expert for _, expert in written]).sum()
        on_host = (locations >= held.bank.resident).sum()
    assert moved
    assert 0 < on_host < len(written)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{len(written)} experts read back whole: {on_host} from the host, {moved} had moved.")
    print(f"This process held at most {peak:.1f} GiB of host memory.")


def check_cut(folder: Path) -> None:
    write_random_checkpoint(folder, PRESET, DENSE_CUT)
    limits = {"max_model_len": 4096, "max_num_seqs": 2, "max_num_batched_tokens": 1024}
    results = []
    for gib in (12, 0):
        with LLM(folder, cpu_offload_gb=gib, precompile=False, **limits) as llm:
            compile_for(llm, [1])
            results.append(_logprobs(llm))
    np.testing.assert_array_equal(*(each.view(np.uint32) for each in results))
    print(f"{results[0].size:,} log-probabilities have the same bits, offloaded and resident.")


def _logprobs(llm: LLM) -> np.ndarray:
    prompt = np.random.default_rng(1).integers(100_000, size=2000).tolist()
    (output,) = llm.generate([prompt], REPLY, use_tqdm=False)
    logprobs = np.stack([row.array for row in output.outputs[0].logprobs])
    assert len(logprobs) == REPLY.max_tokens
    assert np.isfinite(logprobs).all()
    return logprobs


if __name__ == "__main__":
    {"whole": check_whole, "cut": check_cut}[sys.argv[1]](Path(sys.argv[2]))
