"""Times the whole of V4-Flash, with experts in host memory, against a cut that is all resident.

Each model has a process of its own, and yields plain measures. `against_targets` then compares
whichever of them arrived.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from dsv4_jax.backends.selection import build_model
from dsv4_jax.bench import loading, startup, workload
from dsv4_jax.bench.cuts import WHOLE_FLASH
from dsv4_jax.bench.offloading import link
from dsv4_jax.bench.offloading.link import FETCH, STREAM
from dsv4_jax.bench.offloading.skew import Skew
from dsv4_jax.bench.parts import Parts, in_subprocess, require_hopper_for_others, run_all
from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.timing import by_kernel, record
from dsv4_jax.bench.workload import Decoding, Workload, compile_for, dummy_settings, load_dummy
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.sizes import GIB
from dsv4_jax.engine.metrics import Counter
from dsv4_jax.llm import LLM
from dsv4_jax.runtime.fit import fit, measure_room
from dsv4_jax.runtime.fit.weights import Weights
from dsv4_jax.runtime.runner import worker_of
from dsv4_jax.runtime.startup import open_model
from dsv4_jax.scheduler.capacity import Capacity

BASELINE = "flash-64"
STEP_TARGET, NO_MISS_TARGET_MS, PREFILL_TARGET = 1.15, 0.4, 1.25
EVEN, NO_MISS = "even routing", "no miss"
SKEWS = {"skewed to 92%": 0.08, "skewed to 98%": 0.02}  # and the share of experts that miss
FAVOURED = 64  # experts, at most: a batch then touches as many as the baseline's does
TIMED_SECONDS, FEWEST_STEPS = 2, 4  # a step that mostly misses takes half a second
SETTLING_TOKENS, COUNTED_TOKENS = 32, 32  # for the cache to follow a skew, and to measure that
OFFLOADED, CHUNK = f"{WHOLE_FLASH}: experts in host memory", f"{WHOLE_FLASH}: chunk"


class Traffic(NamedTuple):
    """Describes the mean decode step of a run."""

    seconds: float
    hits: float
    misses: float

    @property
    def miss_rate(self) -> float:
        return self.misses / (self.hits + self.misses)


def measure(
    parts: Collection[str], batches: Sequence[int], utilization: float, *, profile: bool = False
) -> Iterator[Result]:
    """Runs the `parts` of `dsv4 bench model --model flash --only`."""
    require_hopper_for_others(utilization)
    runs: Parts = {}
    found: dict[str, float] = {}
    batches = batches if "decode" in parts else ()
    if batches or "prefill" in parts:
        arguments = utilization, "prefill" in parts, batches
        runs[BASELINE] = in_subprocess(_baseline, *arguments)
        runs[WHOLE_FLASH] = in_subprocess(_whole, *arguments, profile)
        runs["targets"] = against_targets(found, batches)  # `found` is full when this starts
    if "load" in parts:
        runs["load"] = loading.measure(utilization)
    if "startup" in parts:
        runs["startup"] = startup.measure_first_token(WHOLE_FLASH, utilization)
    for result in run_all(runs):
        found[result.name] = result.value
        yield result


def against_targets(found: Mapping[str, float], batches: Sequence[int]) -> Iterator[Result]:
    """Yields each comparison for which `found` has all the measures, by their names."""

    def have(*names: str) -> list[float]:
        return [found[name] for name in names] if found.keys() >= set(names) else []

    for batch in batches:
        resident = f"{_decode_name(BASELINE, batch)}: step"
        for routing in (EVEN, *SKEWS):
            name = f"{_decode_name(WHOLE_FLASH, batch)}, {routing}"
            if measures := have(f"{name}: step", resident, f"{name}: missed", FETCH):
                step, compute, missed, speed = measures
                ratio = step / (compute + missed / speed)  # MB over GB/s are milliseconds
                yield Result(name, ratio, f"x {BASELINE}'s step and the fetch", at_most=STEP_TARGET)
        name = f"{_decode_name(WHOLE_FLASH, batch)}, {NO_MISS}"
        if measures := have(f"{name}: step", resident):
            step, compute = measures
            yield Result(name, step - compute, f"ms above {BASELINE}", at_most=NO_MISS_TARGET_MS)
    name = f"{WHOLE_FLASH}, prefill"
    if measures := have(f"{name}: speed", f"{BASELINE}, prefill: speed", CHUNK, OFFLOADED, STREAM):
        speed, resident_speed, chunk, offloaded, stream = measures
        compute, transfer = chunk / resident_speed, offloaded * GIB / (stream * 1e9)
        yield Result(f"{name}: compute", compute * 1e3, "ms")
        yield Result(f"{name}: transfer", transfer * 1e3, "ms")
        ratio = chunk / speed / max(compute, transfer)
        yield Result(name, ratio, "x the longer of those", at_most=PREFILL_TARGET)


def decode(load: Workload, batch: int, expert_bytes: int, profile: bool) -> Iterator[Result]:
    """Times one batch of requests under each routing in turn, so that it is prefilled only once."""
    llm = load.llm
    skew = Skew(worker_of(llm.engine.runner))
    ffn = next(iter(llm.engine.config.mixtures.values()))
    # The cache keeps room for the misses, so that they seldom evict a favoured expert.
    resident = ffn.experts - llm.engine.capacity.offloaded
    favoured = max(ffn.experts_per_token, min(FAVOURED, resident * 2 // 3))
    settling, counted = (max(FEWEST_STEPS, n // batch) for n in (SETTLING_TOKENS, COUNTED_TOKENS))

    def miss_rate() -> float:
        decoding.seconds_for(settling)
        return _traffic(llm, decoding, counted).miss_rate

    def timed() -> Traffic:
        steps = int(TIMED_SECONDS * settling / decoding.seconds_for(settling))
        return _traffic(llm, decoding, min(max(steps, FEWEST_STEPS), workload.TIMED_STEPS))

    def report(routing: str, traffic: Traffic) -> Iterator[Result]:
        name = f"{_decode_name(WHOLE_FLASH, batch)}, {routing}"
        yield Result(f"{name}: hits", 100 * (1 - traffic.miss_rate), "%")
        yield Result(f"{name}: missed", traffic.misses * expert_bytes * 1e-6, "MB a step")
        yield Result(f"{name}: step", traffic.seconds * 1e3, "ms")
        yield Result(f"{name}: speed", batch / traffic.seconds, "tokens/s")
        if profile and routing != EVEN:
            yield from by_kernel(name, decoding.profile(), workload.PROFILED_STEPS)

    with load.decoding(batch) as decoding:
        try:
            yield from report(EVEN, even := timed())
            skew.favour(favoured)
            decoding.seconds_for(3 * settling)  # until nearly all of them have been fetched
            for routing, wanted in SKEWS.items():
                skew.calibrate(favoured, wanted, even.miss_rate, miss_rate)
                yield from report(routing, timed())
            if batch == 1:
                skew.favour(ffn.experts_per_token)
                yield from report(NO_MISS, timed())
        finally:
            skew.undo()


def _baseline(utilization: float, prefill: bool, batches: Sequence[int]) -> Iterator[Result]:
    """Gives the cut the whole model's chunk and pools, so that only the experts differ."""
    require_hopper(utilization)
    whole = _capacity_of_whole(utilization)
    llm = load_dummy(
        BASELINE,
        gpu_memory_utilization=utilization,
        cpu_offload_gb=0,
        max_model_len=whole.max_model_len,
        max_num_seqs=whole.slots,
        max_num_batched_tokens=whole.step_tokens,
        num_gpu_blocks_override=whole.entry_pages,
    )
    compile_for(llm, batches)
    cases: Parts = {"prefill": _prefill(BASELINE, llm)} if prefill else {}
    cases |= {f"batch {n}": _resident_decode(Workload(llm), n) for n in batches}
    yield from run_all(cases)


def _whole(
    utilization: float, prefill: bool, batches: Sequence[int], profile: bool
) -> Iterator[Result]:
    require_hopper(utilization)
    llm = load_dummy(WHOLE_FLASH, gpu_memory_utilization=utilization)
    capacity, weights = llm.engine.capacity, Weights.of(worker_of(llm.engine.runner).model)
    yield Result(OFFLOADED, weights.on_host(capacity.offloaded) / GIB, "GiB")
    resident = 100 * (1 - capacity.offloaded / weights.experts)
    yield Result(f"{WHOLE_FLASH}: resident experts", resident, "%")
    yield Result(CHUNK, capacity.step_tokens, "tokens")
    compile_for(llm, batches)
    load, cases = Workload(llm), Parts()
    if prefill:
        cases["prefill"] = _prefill(WHOLE_FLASH, llm, profile)
    for batch in batches:
        cases[f"batch {batch}"] = decode(load, batch, weights.expert, profile)
    cases["link"] = link.measure(llm)
    cases["memory"] = _spare_memory()
    yield from run_all(cases)


def _capacity_of_whole(utilization: float) -> Capacity:
    settings = Settings(**dummy_settings(WHOLE_FLASH), gpu_memory_utilization=utilization)
    checkpoint, device = open_model(settings), jax.local_devices()[0]
    model = build_model(checkpoint.config, settings.dtype, settings.kernels, device)
    room = measure_room(settings, checkpoint, [device])
    storages = checkpoint.expected_storages(model.dtype)
    return fit(settings, checkpoint, model, room, storages, offloads=True)


def _prefill(cut: str, llm: LLM, profile: bool = False) -> Iterator[Result]:
    chunk = llm.engine.capacity.step_tokens
    load = Workload(llm, chunk)
    yield Result(f"{cut}, prefill: speed", chunk / load.prefill_seconds(), "tokens/s")
    if profile:
        yield from by_kernel(f"{cut}, prefill", record(load.prefill), 1)


def _resident_decode(load: Workload, batch: int) -> Iterator[Result]:
    with load.decoding(batch) as decoding:
        decoding.seconds_for(workload.SETTLING_STEPS)
        step = decoding.seconds_for(workload.TIMED_STEPS) / workload.TIMED_STEPS
    yield Result(f"{_decode_name(BASELINE, batch)}: step", step * 1e3, "ms")


def _spare_memory() -> Iterator[Result]:
    """Reports the memory that the scratch estimate held back in vain, which costs expert hits."""
    stats = jax.local_devices()[0].memory_stats()
    spare = stats["bytes_limit"] - stats["peak_bytes_in_use"]
    yield Result(f"{WHOLE_FLASH}: device memory never used", spare / GIB, "GiB")


def _traffic(llm: LLM, decoding: Decoding, steps: int) -> Traffic:
    def counts() -> list[int]:
        values = {each.name: each.value for each in llm.get_metrics() if isinstance(each, Counter)}
        return [values[f"dsv4:expert_cache_{outcome}"] for outcome in ("hits", "misses")]

    before, seconds, after = counts(), decoding.seconds_for(steps), counts()
    hits, misses = (new - old for new, old in zip(after, before, strict=True))
    return Traffic(seconds / steps, hits / steps, misses / steps)


def _decode_name(cut: str, batch: int) -> str:
    return f"{cut}, decode, batch {batch}"
