"""Times loading a random cut of V4-Flash, in the released format, from the OS's file cache."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from dsv4_jax.backends.selection import build_model
from dsv4_jax.bench.parts import in_subprocess
from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.synthetic import write_random_checkpoint
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.runtime.startup import load_weights

PRESET, DENSE_CUT = "deepseek-v4-flash", {"num_hidden_layers": 7}  # 27 GB
OFFLOADED = {"resident": 0, "a quarter offloaded": 64}  # experts of each layer
TARGET = 5  # GB/s


def measure(utilization: float) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="dsv4-") as folder:
        write_random_checkpoint(folder, PRESET, DENSE_CUT)
        os.sync()  # keeps the disk's work out of the timing
        for name, count in OFFLOADED.items():
            yield from in_subprocess(_load, f"loading, {name}", Path(folder), count, utilization)


def _load(name: str, folder: Path, offloaded: int, utilization: float) -> Iterator[Result]:
    """Loads twice. The first time also traces the small programs that pack, and compiles them."""
    require_hopper(utilization)
    size, device = sum(x.stat().st_size for x in folder.glob("*.safetensors")), jax.devices()[0]
    model = build_model(open_checkpoint(folder).config, "auto", "auto", device)
    for attempt in ("first", "again"):
        start = time.perf_counter()
        load_weights(open_checkpoint(folder), model, offloaded, model.layout.mesh([device]))
        speed = size / (time.perf_counter() - start) * 1e-9
        yield Result(f"{name}, {attempt}", speed, "GB/s", at_least=TARGET)
