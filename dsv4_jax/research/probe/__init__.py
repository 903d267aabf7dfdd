"""Checks, on any model and device, that no bit of a log-probability moves."""

import multiprocessing
import secrets
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from dsv4_jax.llm import LLM
from dsv4_jax.research.probe import cases
from dsv4_jax.research.probe.readings import Finding, Reading
from dsv4_jax.research.probe.rig import Rig
from dsv4_jax.tiers import Tier

__all__ = ["Finding", "probe"]


def probe(
    keywords: dict[str, Any], longest: int | None, *, second_process: bool
) -> Iterator[Finding]:
    """A finding for each case, as it ends. `keywords` are those of `LLM`."""
    if second_process and keywords.get("nnodes", 1) > 1:
        raise ValueError("Followers serve one leader, so nnodes needs --no-second-process.")
    salt = secrets.token_hex()  # so that what an earlier probe left in a tier is no hit
    with tempfile.TemporaryDirectory(prefix="dsv4-probe-") as folder:
        own, theirs = (f"dir:{Path(folder, name)}" for name in ("own", "theirs"))
        if second_process:  # first, and to its end: the model may not fit the device twice
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                readings = process.submit(_read_elsewhere, keywords, longest, salt, theirs).result()
        llm = LLM(**keywords)
        rig = Rig(llm, longest, salt)
        llm.engine.runner.compile_steps(rig.capacity.buckets)
        yield from cases.within_one_process(rig, rig.settings.kv_tiers or ["host:4GiB", own])
        if second_process:
            yield from cases.between_processes(rig, readings, theirs)


def _read_elsewhere(
    keywords: dict[str, Any], longest: int | None, salt: str, tier: str
) -> list[Reading]:
    keywords = {**keywords, "precompile": False}
    llm = LLM(**keywords)
    rig = Rig(llm, longest, salt)
    ends = rig.capacity.buckets[0], rig.capacity.buckets[-1]  # fewer programs to trace
    llm.engine.runner.compile_steps(sorted({*ends}))
    return rig.read(rig.engine([Tier.open(tier)], caching=True, buckets=ends), rig.prompts)
