"""Where the tiny checkpoints lie, and what they must compute, under the same names for all."""

import atexit
import functools
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from dsv4_jax.checkpoint.files import read_header, read_json
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.families.tensors.naming import layer_of

FAMILIES = {"v41": "dspark", "glm": "mtp", "v32": "mtp"}  # beside V4, with their draft heads
# Cuts of V4's golden whose layers are all of one kind, so that a step compiles only one. They are
# for tests that compare two engines. Each gives its layers' numbers in the golden, and their ratio.
ONE_KIND = {"window": ([0, 1, 2, 3], 0), "sparse": ([1, 3], 4)}


def golden_folder(name: str) -> Path:
    """`name` is one of `FAMILIES` or `ONE_KIND`, or V4's "mtp" or "dspark"."""
    if name in ONE_KIND:
        return _cut_to_one_kind(name)
    return Path(__file__).parent / (name if name in FAMILIES else f"deepseek-v4/{name}")


def tensors_of(folder: Path) -> dict[str, np.ndarray]:
    stored = (tensor for file in folder.glob("*.safetensors") for tensor in read_header(file))
    return {tensor.name: tensor.read() for tensor in stored}


@functools.cache
def _cut_to_one_kind(name: str) -> Path:
    (layers, ratio), golden = ONE_KIND[name], golden_folder("mtp")
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp())
    config = read_json(golden / "config.json") | {
        "num_hidden_layers": len(layers),
        "num_hash_layers": int(0 in layers),
        "compress_ratios": [*[ratio] * len(layers), 0],
    }
    tensors = {}
    for key, tensor in tensors_of(golden).items():
        if (layer := layer_of(key)) < 0:
            tensors[key] = tensor
        elif layer in layers and (ratio or not re.search("compressor|indexer", key)):
            tensors[key.replace(str(layer), str(layers.index(layer)), 1)] = tensor
    write_checkpoint(folder := Path(scratch, name), config, dict(sorted(tensors.items())))
    return folder


@functools.cache
def golden_arrays(name: str) -> dict[str, np.ndarray]:
    """Of one of `FAMILIES`. V4.1's exact arrays get the names that the others use."""
    arrays = {
        key.removeprefix("exact_").replace("selected", "picks").replace("token_ids", "tokens"): x
        for key, x in np.load(golden_folder(name) / "expected.npz").items()
    }
    if name == "v41":
        arrays |= {f"experts_{layer}": x for layer, x in enumerate(arrays["experts"])}
        arrays["draft_tokens"] = arrays["draft_tokens"][:, 1:]
    return arrays
