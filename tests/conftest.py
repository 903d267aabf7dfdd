"""What every test shares: the device, and one cache of compiled programs for all workers."""

import contextlib
import ctypes.util
import functools
import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest

from tests.stores.server import ValkeyServer, find_server


def pytest_configure(config):
    # Through the environment, so that workers and the commands under test get these too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
    if cache := getattr(config, "cache", None):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache.mkdir("programs")))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    spend_less_time()


def spend_less_time():
    """None of this changes a program. XLA's flags stay as users have them, since bits follow."""
    if not any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"])):  # a CPU's only
        keep_to_own_cores()
    # Compiling is mostly small allocations. Tests that measure memory leave this out.
    if sys.platform == "linux" and (allocator := ctypes.util.find_library("tcmalloc_minimal")):
        os.environ.setdefault("LD_PRELOAD", allocator)
    # XLA has a thread for each virtual device, and they would interrupt one another at every op.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.set_threshold(100_000)  # tracing makes many objects, and keeps them
    share_programs()


def keep_to_own_cores():
    """XLA has a thread for each core that it may use, and handing work between them is costly."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        if workers <= len(cores):
            os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % workers :: workers])


def share_programs():
    """Lets the tests' many engines share what they trace, which each would free with itself."""
    from dsv4_jax.runtime.compile import programs

    programs.programs = functools.cache(programs.programs)  # before any module imports the name

    from dsv4_jax.runtime import startup
    from dsv4_jax.runtime.ffn_split import programs as split

    split.split_step_program = functools.cache(split.split_step_program)
    startup.free_loading_programs = lambda: None


@functools.cache
def has_hopper():
    # Not before `pytest_configure`: JAX reads the environment as it is imported.
    import jax

    from dsv4_jax.backends.selection import is_hopper

    return is_hopper(jax.devices()[0])


def group_of(item):
    """Tests of one engine go to one worker, or both would compile it. Others go by their file."""
    if hasattr(item.module, "fresh_llm") and "ffn_split" not in item.path.parts:
        families = (name for name in ("v41", "glm", "v32") if name in item.name)
        return next(families, "mesh" if "parallel" in item.path.parts else "v4")
    return item.module.__name__


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.pluginmanager.has_plugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if (mark := item.get_closest_marker("exhaustive")) and not mark.kwargs.get("reason"):
            raise pytest.UsageError(f"{item.nodeid} must say why CI can do without it.")
        if item.get_closest_marker("gpu") and not has_hopper():
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU, and JAX sees none"))


@pytest.fixture(scope="module", autouse=True)
def tidy_between_files():
    # A CPU's step takes some 1,500 memory mappings, and Linux allows a process 65,530.
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        import jax

        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()  # or each later collection spends seconds on the programs that are kept


@pytest.fixture
def valkey_server(tmp_path_factory):
    if not (program := find_server()):
        pytest.skip("needs valkey-server or redis-server on PATH")
    server = ValkeyServer(program, tmp_path_factory.mktemp("valkey"))
    server.start()
    yield server
    server.stop()
