"""How `source/` and `converted/` were made. They stand for users' folders: never make them again.

A new format version gets a folder of its own. The model has every kind of layer and of storage.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.files import CONFIG_FILE, SINGLE_FILE
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import write_json, write_safetensors
from tests.checkpoint.synthetic import SMALL, random_tensors

CONFIG = SMALL | {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "vocab_size": 16,
    "hidden_size": 32,
    "head_dim": 16,
    "qk_rope_head_dim": 8,
    "o_groups": 1,
    "o_lora_rank": 16,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "n_routed_experts": 2,
}

if __name__ == "__main__":
    rng, tensors = np.random.default_rng(0), dict(random_tensors(CONFIG))
    for name in [name for name in tensors if ".experts." in name and name.endswith("w2.weight")]:
        tensors[name] = rng.normal(0, 0.1, (32, 128)).astype(bfloat16)
        del tensors[name.removesuffix("weight") + "scale"]
    tensors["head.weight"] = rng.normal(0, 0.2, (16, 32)).astype(np.float32)
    tensors["mtp.0.norm.weight"] = tensors["norm.weight"]
    source = Path(__file__).with_name("source")
    source.mkdir()
    write_json(source / CONFIG_FILE, CONFIG)
    write_safetensors(source / SINGLE_FILE, tensors)
    with tempfile.TemporaryDirectory() as scratch:  # Orbax records the path that it writes to
        convert(open_checkpoint(source), scratch)
        shutil.copytree(scratch, source.with_name("converted"))
