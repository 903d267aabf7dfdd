"""Checks, on any model and device, that no way of computing a log-probability changes a bit."""

import multiprocessing
import secrets
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from dsv4_jax.llm import LLM
from dsv4_jax.research.probe import cases
from dsv4_jax.research.probe.rig import Finding, Reading, Rig
from dsv4_jax.tiers import Tier


def probe(
    keywords: dict[str, Any], longest: int | None, *, second_process: bool
) -> Iterator[Finding]:
    """Runs the cases, and yields a finding as each ends. `keywords` are those of `LLM`."""
    if second_process and keywords.get("nnodes", 1) > 1:
        raise ValueError("Followers serve one leader, so nnodes needs --no-second-process.")
    salt = secrets.token_hex()  # so that what an earlier probe left in a tier is no hit
    with tempfile.TemporaryDirectory(prefix="dsv4-probe-") as folder:
        local_tier, second_tier = (f"dir:{Path(folder, name)}" for name in ("own", "theirs"))
        if second_process:  # it must end first, since the model may not fit the device twice
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                future = process.submit(_read_elsewhere, keywords, longest, salt, second_tier)
                readings = future.result()
        llm = LLM(**keywords)
        rig = Rig(llm, longest, salt)
        llm.engine.runner.compile_steps(rig.capacity.buckets)
        yield from cases.within_one_process(rig, rig.settings.kv_tiers or ["host:4GiB", local_tier])
        if second_process:
            yield from cases.between_processes(rig, readings, second_tier)


def _read_elsewhere(
    keywords: dict[str, Any], longest: int | None, salt: str, tier: str
) -> list[Reading]:
    """Runs the prompts in the second process, and leaves their pages in `tier`."""
    keywords = {**keywords, "precompile": False}
    llm = LLM(**keywords)
    rig = Rig(llm, longest, salt)
    ends = rig.capacity.buckets[0], rig.capacity.buckets[-1]  # fewer programs to trace
    llm.engine.runner.compile_steps(sorted({*ends}))
    return rig.read(rig.engine([Tier.open(tier)], caching=True, buckets=ends), rig.prompts)
