"""Times the whole model by wall clock, on cuts (reduced presets) that fit one GPU."""

from collections.abc import Collection, Iterator, Sequence

import jax

from dsv4_jax.bench import hugging_face, startup
from dsv4_jax.bench.cuts import CUTS, FLASH_CUTS, SMALL_MIXTURES
from dsv4_jax.bench.parts import Parts, in_subprocess, require_hopper_for_others, run_all
from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.timing import busy_seconds, by_kernel, copy_bandwidth, record
from dsv4_jax.bench.workload import CONTEXT, PROFILED_STEPS, Workload, compile_for, load_cut, resize
from dsv4_jax.cache.pages import pages_for
from dsv4_jax.families.registry import PRESETS, parse_config
from dsv4_jax.llm import LLM
from dsv4_jax.planning.floor import decode_bytes
from dsv4_jax.runtime.runner import worker_of

PREFILL_TARGET, FLOOR_TARGETS, MEMORY_TARGET_GB = 25_000, {1: 1.9, 64: 1.35}, 6
SMALL_FLOOR_TARGETS, OTHER_FLOOR_TARGETS = {1: 2.2, 64: 1.4}, {1: 2.2}
OUTPUT_ROOM = 1024  # tokens. A timed request generates a few hundred
LONG_CONTEXT, LONG_TARGET_MS = 1_000_000, 1.5
TAIL_CONTEXT, TAIL_TARGET = 32_768, 1.6
HOST_BATCH, HOST_CONTEXT, HOST_LENGTH = 256, 256, 1024  # the length has room for the output
IDLE_TARGET = 10  # %. Not 0, since there are gaps between a step's own kernels


def measure(
    cut: str, parts: Collection[str], batches: Sequence[int], *, profile: bool = False
) -> Iterator[Result]:
    """Runs the benchmark's `parts`, which are named as in `dsv4 bench model --only`."""
    require_hopper_for_others()
    runs: Parts = {}
    if shared := [name for name in ("prefill", "decode", "host") if name in parts]:
        runs[", ".join(shared)] = in_subprocess(at_8k, cut, shared, batches, profile)
    others = {
        "startup": startup.measure(cut),
        "transformers": in_subprocess(hugging_face.measure),
        "long": in_subprocess(at_a_million, cut),
    }
    return run_all(runs | {name: run for name, run in others.items() if name in parts})


def at_8k(
    cut: str, parts: Collection[str], batches: Sequence[int], profile: bool
) -> Iterator[Result]:
    """Runs the parts that share one engine: prefill and decode at 8K tokens, and host work."""
    require_hopper()
    bandwidth = copy_bandwidth()
    yield Result("copy bandwidth", bandwidth * 1e-12, "TB/s")
    batches = batches if "decode" in parts else ()
    config = parse_config(PRESETS[CUTS[cut][0]])
    has_tail = "prefill" in parts and config.first_upper_layer is not None
    llm = _load(cut, batches, TAIL_CONTEXT if has_tail else CONTEXT, crowded="host" in parts)
    workload, cases = Workload(llm), Parts()
    if "prefill" in parts:
        cases["prefill"] = _prefill(cut, workload, profile)
    for batch in batches:
        cases[f"batch {batch}"] = _decode(cut, workload, batch, bandwidth, profile)
    if "host" in parts:
        cases["host"] = _host_work(cut, llm)
    cases["memory"] = _memory(f"{cut}, 8K", llm)
    if has_tail:
        cases["tail"] = _skipping_upper_layers(cut, llm)
    yield from run_all(cases)


def at_a_million(cut: str) -> Iterator[Result]:
    """Times a decode step at a million tokens of context against one at 8K.

    The step at 8K runs first, in an engine that is sized for 8K and so has the lower memory peak.
    """
    require_hopper()
    name = f"{cut}, decode, batch 1, 1M"
    short = Workload(_load(cut, [1], CONTEXT)).step_seconds(1)
    yield Result(f"{name}: step at 8K", short * 1e3, "ms")
    llm = _load(cut, [1], LONG_CONTEXT)
    step = Workload(llm, LONG_CONTEXT).step_seconds(1)
    yield Result(f"{name}: step", step * 1e3, "ms")
    yield Result(name, (step - short) * 1e3, "ms above 8K", at_most=LONG_TARGET_MS)
    yield from _memory(f"{cut}, 1M", llm)


def _load(cut: str, batches: Sequence[int], context: int, *, crowded: bool = False) -> LLM:
    """Loads one of `CUTS` with room for each of `batches` at `context` tokens.

    With `crowded`, it also has room for the large batch of `_host_work`.
    """
    room = OUTPUT_ROOM if cut in SMALL_MIXTURES else CONTEXT  # their caches are far larger
    lengths = [(batch, context + room) for batch in batches or [1]]
    lengths += [(HOST_BATCH, HOST_LENGTH)] * crowded
    slots = max(batch for batch, _ in lengths)
    pages = max(batch * pages_for(length) for batch, length in lengths)
    llm = load_cut(cut, slots, context, max_model_len=context + room, num_gpu_blocks_override=pages)
    compile_for(llm, [*batches, *[HOST_BATCH] * crowded])
    return llm


def _prefill(cut: str, workload: Workload, profile: bool) -> Iterator[Result]:
    speed = CONTEXT / workload.prefill_seconds()
    target = PREFILL_TARGET if cut in FLASH_CUTS else None
    yield Result(f"{cut}, prefill, 8K", speed, "tokens/s", at_least=target)
    if profile:
        yield from by_kernel("prefill", record(workload.prefill), 1)


def _decode(
    cut: str, workload: Workload, batch: int, bandwidth: float, profile: bool
) -> Iterator[Result]:
    name = f"{cut}, decode, batch {batch}, 8K"
    others = SMALL_FLOOR_TARGETS if cut in SMALL_MIXTURES else OTHER_FLOOR_TARGETS
    targets = FLOOR_TARGETS if cut in FLASH_CUTS else others
    floor = decode_bytes(workload.llm.engine.config, batch, CONTEXT) / bandwidth
    with workload.decoding(batch) as decoding:
        step = decoding.step_seconds()
        yield Result(f"{name}: step", step * 1e3, "ms")
        yield Result(f"{name}: floor", floor * 1e3, "ms")
        yield Result(name, step / floor, "x the floor", at_most=targets.get(batch))
        if profile:
            yield from by_kernel(f"decode, batch {batch}", decoding.profile(), PROFILED_STEPS)


def _host_work(cut: str, llm: LLM) -> Iterator[Result]:
    """Times the host's share of a step, which is hidden if it overlaps longer work on the GPU."""
    name = f"{cut}, host work, {HOST_BATCH} requests"
    with Workload(llm, HOST_CONTEXT).decoding(HOST_BATCH) as decoding:
        step, host = decoding.step_seconds(), decoding.host_seconds()
        yield Result(f"{name}: step", step * 1e3, "ms")
        yield Result(f"{name}: host", host * 1e3, "ms")
        busy = sum(busy_seconds(decoding.profile()).values()) / PROFILED_STEPS
    yield Result(f"{name}: GPU busy", busy * 1e3, "ms")
    yield Result(f"{name}: GPU idle", 100 * (1 - busy / step), "% of a step", at_most=IDLE_TARGET)
    yield Result(name, host / busy, "x the GPU's", at_most=1)


def _skipping_upper_layers(cut: str, llm: LLM) -> Iterator[Result]:
    """Times prefill with the upper layers run on only the end of the prompt, and on all of it."""
    workload, name = Workload(llm, TAIL_CONTEXT), f"{cut}, prefill, 32K"
    short = workload.prefill_seconds()
    resize(llm, snapshot_tokens=0)
    whole = workload.prefill_seconds()
    yield Result(f"{name}: whole", TAIL_CONTEXT / whole, "tokens/s")
    yield Result(f"{name}: with the tail", TAIL_CONTEXT / short, "tokens/s")
    yield Result(name, whole / short, "x as fast with the tail", at_least=TAIL_TARGET)


def _memory(name: str, llm: LLM) -> Iterator[Result]:
    worker = worker_of(llm.engine.runner)
    held = sum(array.nbytes for array in jax.tree.leaves((worker.params, worker.state.pools)))
    beyond = (worker.mesh.local_devices[0].memory_stats()["peak_bytes_in_use"] - held) * 1e-9
    yield Result(f"{name}: beyond weights and pools", beyond, "GB", at_most=MEMORY_TARGET_GB)
