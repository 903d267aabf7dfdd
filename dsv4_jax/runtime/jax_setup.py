"""Sets up JAX for the whole process: its compilation cache, devices and share of memory.

This is the only module that imports what is private to JAX.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging
from jax._src import distributed
from jax._src.xla_bridge import backends_are_initialized
from jax.sharding import Mesh

from dsv4_jax.config.settings import Settings
from dsv4_jax.parallel.layout import Layout

# JAX reads its share of a GPU from one of these, once, as the backend starts.
SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
JAX_DEFAULT_SHARE = 0.75
START_SECONDS = 300  # for all the hosts to appear
SHUTDOWN_SECONDS = 5
GAP_BYTES = 8 << 20  # less than the scratch of a released model's smallest step


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has already decided about that."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsv4-jax"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        logging.warning("Compiled programs will not be kept: %s", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def use_cpu_only() -> None:
    """Keeps JAX on the CPU, or even a process that runs nothing would take most of a GPU."""
    if not backends_are_initialized():
        jax.config.update("jax_platforms", "cpu")


def start_device(utilization: float) -> jax.Device:
    """Returns the first local device, starting JAX with that share of a GPU unless one is set."""
    if not backends_are_initialized() and _configured_share() is None:
        os.environ[SHARE_VARIABLES[0]] = str(utilization)
    return jax.local_devices()[0]


def start_meshes(
    settings: Settings, devices: Sequence[jax.Device] | None = None
) -> tuple[Mesh, Mesh | None]:
    """Starts JAX, and returns the mesh and, under the FFN split, the FFN devices' mesh."""
    use_compilation_cache()
    layout, devices = Layout.of(settings), devices or _first_devices(settings)
    ffn_mesh = layout.ffn_side.mesh(devices[layout.devices :]) if layout.ffn else None
    return layout.mesh(devices[: layout.devices]), ffn_mesh


def checked_devices(devices: Any, settings: Settings) -> list[jax.Device] | None:
    """Returns the `devices` that a user gave as a list, or raises ValueError if they cannot do."""
    if devices is None:
        return None
    listed = list(np.ravel(np.array(devices, object)))
    if not all(isinstance(device, jax.Device) for device in listed):
        raise ValueError(f"devices must be a list from jax.devices(); got {devices!r}.")
    if settings.nnodes > 1 or any(x.process_index != x.client.process_index() for x in listed):
        raise ValueError("devices must all belong to this process, so nnodes must be 1.")
    if len(set(listed)) < len(listed) or len({device.device_kind for device in listed}) > 1:
        raise ValueError(f"devices must be distinct, and of one kind; got {listed}.")
    layout = Layout.of(settings)
    if len(listed) != (needed := layout.devices + layout.ffn):
        raise ValueError(
            f"devices lists {len(listed)}, but the mesh takes {needed}: data_parallel_size x "
            "tensor_parallel_size x decode_context_parallel_size + ffn_parallel_size."
        )
    return listed


@contextmanager
def without_context_mesh() -> Iterator[None]:
    """Sets aside any mesh that the caller, such as a trainer, has given to `jax.set_mesh`.

    JAX refuses to run a program on other devices than that mesh's.
    """
    with nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        yield


def join_hosts(address: str, port: int, hosts: int, rank: int) -> Any:
    """Connects this process to the other hosts, and returns the key-value store that they share."""
    if rank == 0:
        _check_free(address, port)
    if jax.distributed.is_initialized() or backends_are_initialized():
        raise ValueError(
            "With nnodes above 1, the model must be the first use of JAX in its process."
        )
    # Without this, a lost follower would abort the leader.
    jax.config.update("jax_enable_recoverability", True)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    endpoint = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    jax.distributed.initialize(
        endpoint,
        hosts,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=endpoint,  # by default it listens on every interface
        initialization_timeout=START_SECONDS,
        shutdown_timeout_seconds=SHUTDOWN_SECONDS,
    )
    return distributed.global_state.client


def poll_until_ready(arrays: Any, check: Callable[[], None] = lambda: None) -> Any:
    """Waits for `arrays` by polling, where they may never be ready. `check` may raise meanwhile.

    A thread that is left blocked inside JAX would abort the process as it exits.
    """
    start = time.monotonic()
    while not all(array.is_ready() for array in jax.tree.leaves(arrays)):
        check()
        time.sleep(min(0.1, 1e-4 + (time.monotonic() - start) / 20))
    return jax.block_until_ready(arrays)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turns XLA's error for lack of memory into a MemoryError that says what to change."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises it as either
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("RESOURCE_EXHAUSTED")[2].lstrip(": ").splitlines()[0]
        raise MemoryError(
            f"The device ran out of memory: {cause.rstrip('.')}. If another program shares it, "
            "lower gpu_memory_utilization. Otherwise lower max_num_batched_tokens or "
            "kv_cache_memory_bytes, or raise cpu_offload_gb."
        ) from error


def leave_a_gap(device: jax.Device) -> jax.Array | None:
    """Leaves a hole in a GPU's memory for short-lived small arrays, while the result is held.

    Those arrays would otherwise shift a step's scratch, and XLA updates its CUDA graphs whenever
    that moves.
    """
    # Updating a graph takes the host's time in a launch, which `python -m scripts.time_launches`
    # prints. This can go once no bucket's figure rises on a GPU when it returns None.
    if device.platform != "gpu":
        return None
    gap, wall = (jax.device_put(np.zeros(GAP_BYTES, np.uint8), device) for _ in range(2))
    gap.block_until_ready().delete()
    return wall


def free_bytes(device: jax.Device, utilization: float) -> int | None:
    """Returns what is still free of `utilization` of the device's memory, or None on a CPU."""
    stats = device.memory_stats()
    if device.platform == "cpu" or not stats:
        return None
    share = (_configured_share() or JAX_DEFAULT_SHARE) if device.platform == "gpu" else 1
    if share < utilization:
        given = f"JAX had already been given {share:g} of the GPU's memory"
        logging.warning("%s, so gpu_memory_utilization=%g is lowered to that.", given, utilization)
    return int(stats["bytes_limit"] * min(1, utilization / share)) - stats["bytes_in_use"]


def _first_devices(settings: Settings) -> list[jax.Device]:
    """Starts JAX, and returns the mesh's devices: an equal number of each host's first ones."""
    layout = Layout.of(settings)
    per_host = (layout.devices + layout.ffn) // settings.nnodes
    if per_host > 1 and not backends_are_initialized() and not _has_set_cpu_devices():
        jax.config.update("jax_num_cpu_devices", per_host)
    first = start_device(settings.gpu_memory_utilization)
    devices = []
    for host in range(settings.nnodes) if settings.nnodes > 1 else [first.process_index]:
        host_devices = [device for device in jax.devices() if device.process_index == host]
        if len(host_devices) < per_host:
            where = f" on host {host}" if settings.nnodes > 1 else ""
            hint = f" For virtual ones, set JAX_NUM_CPU_DEVICES={per_host} before JAX starts."
            raise ValueError(
                f"The mesh needs {per_host} devices{where}, and JAX sees {len(host_devices)} "
                f"of the kind {first.device_kind}.{hint if first.platform == 'cpu' else ''}"
            )
        devices += host_devices[:per_host]
    return devices


def _check_free(address: str, port: int) -> None:
    """Raises ValueError if the port cannot be bound, where JAX's coordinator would crash."""
    try:
        family, *_, endpoint = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(endpoint, family=family).close()
    except OSError as error:
        where = f"master_addr={address} and master_port={port}"
        raise ValueError(f"Cannot listen on {where}: {error.strerror}.") from error


def _has_set_cpu_devices() -> bool:
    by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return by_flag or jax.config.values["jax_num_cpu_devices"] >= 0


def _configured_share() -> float | None:
    return next((float(os.environ[name]) for name in SHARE_VARIABLES if os.environ.get(name)), None)
