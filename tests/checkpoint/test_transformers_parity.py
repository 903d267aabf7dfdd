"""Four layers at Flash's full width, read from the same files by us and by transformers.

Run it alone: transformers falls back to the CPU unless 40 GiB of the GPU are free.
"""

import importlib.util
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from dsv4_jax.backends.selection import build_model
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import write_checkpoint
from pallas_kernels.ops import Ops
from tests.checkpoint.synthetic import FLASH_CUT, random_tensors
from tests.model.driver import Driver

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "transformers", "accelerate"])),
        reason="needs torch, transformers and accelerate",
    ),
]

TOKENS, STEP_ROWS = 3072, 1024
FIRST_TO_DROP = 4 * FLASH_CUT["index_topk"] + 3  # the first position with more entries than top-k
MODES = {"pallas": ("auto", "auto"), "xla": ("auto", "xla"), "float32": ("float32", "xla")}


class Comparison:
    """Runs each of our modes, and transformers, side by side: most of the time is compiling."""

    def __init__(self, folder: Path, pool: ThreadPoolExecutor):
        tokens = np.random.default_rng(0).integers(FLASH_CUT["vocab_size"], size=TOKENS)
        write_checkpoint(folder, FLASH_CUT, random_tensors(FLASH_CUT))
        np.save(folder / "tokens.npy", tokens)
        command = [sys.executable, Path(__file__).with_name("transformers_oracle.py"), folder]
        self._folder, self._theirs = folder, pool.submit(subprocess.run, command, check=True)
        checkpoint = open_checkpoint(folder)
        self.models = {
            mode: build_model(checkpoint.config, dtype, kernels, jax.devices()[0])
            for mode, (dtype, kernels) in MODES.items()
        }

        def logits(model, params):
            driver = Driver(model, params, slots=1, max_tokens=TOKENS)
            return driver.prefill(tokens, STEP_ROWS).logits

        self._ours = {
            mode: pool.submit(logits, model, checkpoint.load(model.dtype))
            for mode, model in self.models.items()
        }

    def distances(self, mode: str, their_dtype: str) -> np.ndarray:
        """The RMS difference of the logits at each position."""
        self._theirs.result()
        theirs = np.load(self._folder / f"{their_dtype}.npy", mmap_mode="r")
        assert 0.5 < rms(theirs[-1]) < 2
        pairs = zip(self._ours[mode].result(), theirs, strict=True)
        return np.array([rms(our_row - their_row) for our_row, their_row in pairs])


def rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x).mean()))


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash-cut")
    with ThreadPoolExecutor(len(MODES) + 1) as pool:
        yield Comparison(folder, pool)
    shutil.rmtree(folder)  # 7 GB


@pytest.fixture
def measure(comparison, capsys):
    def measure(mode: str, their_dtype: str) -> np.ndarray:
        each = comparison.distances(mode, their_dtype)
        with capsys.disabled():
            print(
                f"\n{mode} from transformers in {their_dtype}: RMS {rms(each):.3g}, "
                f"{rms(each[FIRST_TO_DROP:]):.3g} where top-k drops entries; median position "
                f"{np.median(each):.3g}, worst {each.max():.3g}"
            )
        return each

    return measure


def test_float32_matches_transformers(measure):
    # Random weights leave near ties, so a few positions may choose another expert or entry.
    each = measure("float32", "float32")
    assert np.median(each[:FIRST_TO_DROP]) < 1e-4
    assert np.median(each[FIRST_TO_DROP:]) < 1e-4


@pytest.mark.parametrize("their_dtype", ["float32", "bfloat16"])
def test_kernels_are_as_near_to_transformers_as_the_reference_ops(comparison, measure, their_dtype):
    reference, kernels = measure("xla", their_dtype), measure("pallas", their_dtype)
    assert rms(kernels) <= 1.5 * rms(reference)
    assert rms(kernels[FIRST_TO_DROP:]) <= 1.5 * rms(reference[FIRST_TO_DROP:])
    assert comparison.models["pallas"].ops != Ops() == comparison.models["xla"].ops
