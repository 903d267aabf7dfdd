"""Checks, on any model and device, that no way of computing a log-probability changes a bit."""

import multiprocessing
import secrets
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from absl import logging

from dsv4_jax.config.saving import File, check_writable
from dsv4_jax.config.settings import Settings
from dsv4_jax.llm import LLM
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.research.probe import adapters, cases
from dsv4_jax.research.probe.reference import Reference
from dsv4_jax.research.probe.rig import Finding, Rig
from dsv4_jax.tiers import Tier

T = TypeVar("T")

# The keywords that one device does without. Its memory decides its longest context.
OF_THE_MESH = {
    *("data_parallel_size", "decode_context_parallel_size", "tensor_parallel_size"),
    *("enable_expert_parallel", "ffn_parallel_size", "nnodes", "max_model_len"),
}


def probe(
    keywords: dict[str, Any],
    longest: int | None,
    *,
    second_process: bool,
    one_device: bool | None = None,
    against: File | None = None,
    save: File | None = None,
    overwrite: bool = False,
) -> Iterator[Finding]:
    """Runs the cases, and yields a finding as each ends. `keywords` are those of `LLM`.

    With `one_device` at None, a mesh is compared with one device if that can run the model, unless
    there is a saved reading to compare it `against`, or no `second_process` may be started.
    """
    if second_process and keywords.get("nnodes", 1) > 1:
        raise ValueError("Followers serve one leader, so nnodes needs --no-second-process.")
    saved = None if against is None else Reference.load(against)
    if save is not None:
        check_writable(save, overwrite)
    layout = Layout.of(Settings(**keywords))
    by_default = second_process and not saved and layout.devices + layout.ffn > 1
    salt = secrets.token_hex()  # so that what an earlier probe left in a tier is no hit
    with tempfile.TemporaryDirectory(prefix="dsv4-probe-") as folder:
        local, theirs, alone = (f"dir:{Path(folder, name)}" for name in ("own", "theirs", "alone"))
        # The other processes must end first, since the model may not fit the device twice.
        single = None
        if by_default if one_device is None else one_device:
            single = _on_one_device(keywords, longest, salt, alone, required=bool(one_device))
        second = _apart(partial(_read, keywords, longest, salt, theirs)) if second_process else None
        llm = LLM(**keywords)
        rig = Rig(llm, longest, salt)
        for reference in filter(None, (saved, single)):
            reference.check(rig)
        llm.engine.runner.compile_steps(rig.capacity.buckets)
        if save is not None:
            Reference.of(rig, str(save)).save(save, overwrite)
        yield from cases.within_one_process(rig, rig.settings.kv_tiers or ["host:4GiB", local])
        if rig.capacity.adapters:
            yield from adapters.with_adapters(rig)
        if second:
            yield from cases.between_processes(rig, second.readings, theirs)
        if single:
            yield cases.against(rig, "against one device", single.readings)
            yield cases.against(rig, "a hit on one device's pages", single.readings, alone)
        if saved:
            yield cases.against(rig, "against the saved reading", saved.readings)


def _on_one_device(
    keywords: dict[str, Any], longest: int | None, salt: str, tier: str, *, required: bool
) -> Reference | None:
    """Reads the model on one device. If that cannot run it, only a `required` reading raises."""
    single = {name: value for name, value in keywords.items() if name not in OF_THE_MESH}
    try:
        return _apart(partial(_read, single, longest, salt, tier))
    except (ValueError, MemoryError) as error:
        if required:
            raise ValueError(f"One device cannot run this. {error}") from error
        logging.warning(
            "The mesh is not compared with one device, which cannot run this. %s", error
        )
        return None


def _apart(call: Callable[[], T]) -> T:
    """Makes a call in a process of its own, which has ended when this returns."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call).result()


def _read(keywords: dict[str, Any], longest: int | None, salt: str, tier: str) -> Reference:
    """Loads the model, runs the prompts, and leaves their pages in `tier`."""
    keywords = {**keywords, "precompile": False}
    llm = LLM(**keywords)
    rig = Rig(llm, longest, salt)
    ends = rig.capacity.buckets[0], rig.capacity.buckets[-1]  # fewer programs to trace
    llm.engine.runner.compile_steps(sorted({*ends}))
    readings = rig.read(rig.engine([Tier.open(tier)], caching=True, buckets=ends), rig.prompts)
    return Reference("The other process", rig.made_with, readings)
