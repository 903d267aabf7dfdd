"""Starts one process's worker: checks that the model fits, then loads it while compiling."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
from absl import logging
from jax.sharding import Mesh

from dsv4_jax.backends.selection import build_model
from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.expert_store import ExpertStore
from dsv4_jax.checkpoint.hub import folder_digest
from dsv4_jax.checkpoint.loading.host_memory import free_loading_programs
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.replay import Returned
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime import fit, jax_setup
from dsv4_jax.runtime.compile.abstract import abstract_arrays, abstract_params
from dsv4_jax.runtime.compile.precompile import Signatures, compiling
from dsv4_jax.runtime.compile.programs import programs
from dsv4_jax.runtime.ffn_split import placeholders
from dsv4_jax.runtime.ffn_split.programs import split_programs
from dsv4_jax.runtime.ffn_split.worker import FfnSplitWorker
from dsv4_jax.runtime.worker import Worker
from dsv4_jax.scheduler.capacity import Capacity
from pallas_kernels.formats.rows import Bf16Rows

# Maps this host's room to the least of all hosts' rooms, so that all choose the same capacity.
Agree = Callable[[fit.Room], fit.Room]


def open_model(settings: Settings) -> Checkpoint:
    """Reads the config, and checks the settings against it. No device is touched."""
    checkpoint = open_checkpoint(
        settings.model,
        load_format=settings.load_format,
        hf_overrides=settings.hf_overrides,
        seed=settings.seed,
        speculation=settings.speculation,
        revision=settings.revision,
        generation_config=settings.generation_config,
        override_generation_config=settings.override_generation_config,
    )
    config = checkpoint.config
    if (settings.max_model_len or 0) > config.max_positions:
        limit = f"the model has only {config.max_positions} positions"
        raise ValueError(f"max_model_len is {settings.max_model_len}, but {limit}.")
    unquantized = checkpoint.folder and not checkpoint.config_json.get("quantization_config")
    if settings.quantization and unquantized:
        raise ValueError(
            f"quantization is {settings.quantization!r}, but {settings.model} is not quantised, "
            "and nothing is quantised as it loads. Leave it out, or name a quantised release."
        )
    cached_as = "bfloat16" if isinstance(config.formats.entries, Bf16Rows) else "fp8"
    if not settings.kv_cache_dtype.startswith(("auto", cached_as)):
        raise ValueError(
            f"kv_cache_dtype is {settings.kv_cache_dtype!r}, but {settings.model} keeps its cache "
            f"in {cached_as}, as its publisher does. Leave it out."
        )
    wanted_drafts = (settings.speculative_config or {}).get("num_speculative_tokens") or 0
    if wanted_drafts > config.drafts:  # only a warning: drafts change the speed, not the output
        logging.warning("This head drafts at most %d tokens, not %d.", config.drafts, wanted_drafts)
    Layout.of(settings).check(config)
    _returned(settings).check(config)
    config = replace(config, tokenizer_digest=folder_digest(checkpoint.folder))
    return replace(checkpoint, config=config)


@jax_setup.explain_out_of_memory()
@jax_setup.without_context_mesh()
def load_worker(
    settings: Settings,
    checkpoint: Checkpoint,
    agree: Agree = lambda room: room,
    devices: Sequence[jax.Device] | None = None,  # by default, JAX's first
) -> tuple[Worker, Capacity]:
    """Returns a worker that holds the weights, and the capacity that it is to allocate."""
    free_dropped_engines()
    mesh, ffn_mesh = jax_setup.start_meshes(settings, devices)
    local_devices = [*mesh.local_devices, *(ffn_mesh.local_devices if ffn_mesh else ())]
    layout, device = Layout.of(settings), local_devices[0]
    if layout.ffn and device.platform not in placeholders.PLATFORMS:
        raise ValueError(f"ffn_parallel_size needs GPUs or CPUs, not a {device.device_kind}.")
    model = build_model(checkpoint.config, settings.dtype, settings.kernels, device, layout)
    model = replace(model, returned=_returned(settings), adapter_room=settings.adapter_room)
    model.backend.check(model, device)
    room = agree(fit.measure_room(settings, checkpoint, local_devices))
    capacity = _fit(settings, checkpoint, model, room, device)
    tables = checkpoint.engram_tables(settings.tokenizer)

    jitted = split_programs(model, mesh, ffn_mesh) if ffn_mesh else programs(model, mesh)
    lowerings = []
    if settings.precompile and device.platform != "cpu":
        storages, pinned = checkpoint.storages(model.dtype), _pins(mesh)
        inputs = abstract_arrays(model, capacity, mesh, storages, pinned=pinned, ffn_mesh=ffn_mesh)
        lowerings = [*Signatures(jitted, model, mesh, capacity, *inputs).everything()]
    with compiling(lowerings, progress=True):
        start = time.perf_counter()
        params, experts = load_weights(checkpoint, model, capacity.offloaded, mesh, ffn_mesh)
        seconds = time.perf_counter() - start
        logging.info("The weights were loaded in %.2f s.", seconds)
    worker_class = FfnSplitWorker if layout.ffn else Worker
    return worker_class(settings, model, mesh, jitted, params, tables, experts, seconds), capacity


def free_dropped_engines() -> None:
    """Takes back the memory and the programs of every engine that nothing refers to any more."""
    free_loading_programs()
    gc.collect()


def load_weights(
    checkpoint: Checkpoint, model: Model, offloaded: int, mesh: Mesh, ffn_mesh: Mesh | None = None
) -> tuple[Params, ExpertStore | None]:
    """Returns the parameters and, if any are `offloaded`, the store of all the routed experts."""
    load = partial(checkpoint.load, model.dtype, model.layout, mesh, ffn_mesh)
    if not offloaded:
        return load(), None
    moe = abstract_params(model, mesh, checkpoint.storages(model.dtype), ffn_mesh).moe
    assert moe
    experts = ExpertStore((moe.gate_up, moe.down), offloaded, pinned=_pins(mesh))
    with experts.filling() as sink:
        return load(offload=sink), experts


def _returned(settings: Settings) -> Returned:
    return Returned(settings.enable_return_routed_experts, settings.enable_return_picks)


def _pins(mesh: Mesh) -> bool:
    """Says whether offloaded experts need pinned memory. A CPU's arrays are on the host anyway."""
    return mesh.devices.flat[0].platform == "gpu"


def _fit(
    settings: Settings, checkpoint: Checkpoint, model: Model, room: fit.Room, device: jax.Device
) -> Capacity:
    """Chooses and logs the capacity, refusing a model that cannot fit before fetching any shard."""
    choose = partial(fit.fit, settings, checkpoint, model, room, offloads=fit.can_offload(device))
    expected = checkpoint.expected_storages(model.dtype)
    if warning := fit.slow_device_warning(settings, model, expected, device):
        logging.warning("%s", warning)
    capacity = choose(expected)
    if (storages := checkpoint.storages(model.dtype)) != expected:  # the files overrule the config
        capacity = choose(storages)
    if notice := fit.offloading_notice(model, storages, capacity):
        logging.warning("%s", notice)  # the only level that is shown by default
    logging.info("%s", capacity)
    return capacity
