"""Measures the room that this machine has for a model: on its devices, in memory and on disk."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from dsv4_jax.backends.selection import is_hopper
from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.runtime import jax_setup


class Room(NamedTuple):
    """Says how many bytes a model may take."""

    device: int | None  # per device, before loading. None on a CPU, which uses host memory
    host: int
    disk: int  # in the hub's cache

    @classmethod
    def least(cls, rooms: Iterable[Sequence[Any]]) -> "Room":
        """Returns the room that all of several hosts have."""
        device, host, disk = zip(*rooms, strict=True)
        return cls(_least(device), min(host), min(disk))


class _CgroupFiles(NamedTuple):
    """Names where one version of cgroups keeps its accounts of memory."""

    mount: str  # within /sys/fs/cgroup
    limit: str
    usage: str
    prefix: str  # of the lines in memory.stat that count the groups below it too


# Keyed by the controller that /proc/self/cgroup lists, which is empty in version 2.
_CGROUP_FILES = {
    "": _CgroupFiles("", "memory.max", "memory.current", ""),
    "memory": _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def can_offload(device: jax.Device) -> bool:
    """Says whether such a device can keep experts in host memory."""
    return device.platform == "cpu" or is_hopper(device)


def measure_room(settings: Settings, checkpoint: Checkpoint, devices: Iterable[jax.Device]) -> Room:
    """Measures this machine's room. `devices` are the local ones that the model will use."""
    share = settings.gpu_memory_utilization
    usable = _least(jax_setup.free_bytes(device, share) for device in devices)
    return Room(usable, available_host_bytes(), free_disk_bytes(checkpoint))


def available_host_bytes() -> int:
    """Returns the memory that this process can take without swapping, or being killed."""
    return min([psutil.virtual_memory().available, *cgroup_headrooms(Path("/"))])


def free_disk_bytes(checkpoint: Checkpoint) -> int:
    """Returns the free space where a hub's model is cached. Other models need none."""
    return shutil.disk_usage(checkpoint.folder).free if checkpoint.repo and checkpoint.folder else 0


def cgroup_headrooms(root: Path) -> Iterator[int]:
    """Yields what is left under each limit on this process's cgroup, and on those above it."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        for files in filter(None, map(_CGROUP_FILES.get, controllers.split(","))):
            mount, cgroup = root / "sys/fs/cgroup" / files.mount, Path(path.lstrip("/"))
            for group in (cgroup, *cgroup.parents):
                if (left := _headroom(mount / group, files)) is not None:
                    yield left


def _least(free: Iterable[int | None]) -> int | None:
    return min((size for size in free if size is not None), default=None)


def _headroom(group: Path, files: _CgroupFiles) -> int | None:
    try:
        limit, usage = (int((group / name).read_text()) for name in (files.limit, files.usage))
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # a container hides the group, or its limit is "max"
        return None
    page_cache = (stats.get(files.prefix + name, 0) for name in ("active_file", "inactive_file"))
    return max(0, limit - usage + sum(map(int, page_cache)))
