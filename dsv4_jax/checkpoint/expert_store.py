"""Keeps the expert bank between steps, and reads and writes its experts wherever they now lie."""

import contextlib
import itertools
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from dsv4_jax.checkpoint.hashing import hash_experts
from dsv4_jax.checkpoint.loading import pieces, shards
from dsv4_jax.checkpoint.loading.host_memory import loading_jit
from dsv4_jax.checkpoint.loading.loader import ExpertSink
from dsv4_jax.parallel.sharding import BANKS
from pallas_kernels.expert_bank.reference import STAGING_BUFFERS, ExpertBank, Matrices
from pallas_kernels.formats.weights import Grouped
from pallas_kernels.hopper import driver

_TOUCHED_AT_ONCE, _TOUCHING_THREADS = 256 << 20, 8


def abstract_bank(matrices: Matrices, offloaded: int, *, pinned: bool) -> ExpertBank:
    """Describes the banks of all the devices over which the abstract `matrices` are sharded.

    The devices' banks lie side by side along the second axis of every array.
    """
    first = jax.tree.leaves(matrices)[0]
    layers, experts = first.sharding.shard_shape(first.shape)[:2]
    sharding = NamedSharding(first.sharding.mesh, BANKS)

    def array(rows: int, per_device: int, like: Any = None, dtype: Any = jnp.int32) -> Any:
        rest, dtype = ((), dtype) if like is None else (like.shape[2:], like.dtype)
        shape = rows, per_device * sharding.mesh.size, *rest
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    kind, host = ExpertBank, jax.tree.map(partial(array, layers, offloaded), matrices)
    if pinned:
        from pallas_kernels.expert_bank.gpu import PinnedExpertBank

        kind, host = PinnedExpertBank, array(len(jax.tree.leaves(matrices)), 2, dtype=jnp.uint32)
    slots = layers * (experts - offloaded) + STAGING_BUFFERS * offloaded
    return kind(
        slots=jax.tree.map(partial(array, 1, slots), matrices),
        host=host,
        expert_map=array(layers, experts),
        ages=array(layers, experts),
        counts=array(1, 2),
        offloaded=offloaded,
    )


class ExpertStore:
    """Holds the routed experts of this process's devices. Each step takes `bank` and returns it."""

    def __init__(self, matrices: Matrices, offloaded: int, *, pinned: bool) -> None:
        """Makes room for the abstract `matrices`. `filling` then takes their values."""
        self.matrices = matrices
        abstract = abstract_bank(matrices, offloaded, pinned=pinned)
        self._sharding = NamedSharding(jax.tree.leaves(matrices)[0].sharding.mesh, BANKS)
        self._pinned: dict[jax.Device, Any] = {}
        if devices := self._sharding.addressable_devices:
            banks = {device: self._blank(abstract, device, pinned) for device in devices}
            self.bank = shards.join(banks, self._sharding)
        else:
            self.bank = shards.elsewhere(abstract, self._sharding)

    @contextmanager
    def by_device(self) -> Iterator[dict[jax.Device, "DeviceExperts"]]:
        """Takes the bank apart, once the last step is done with it, and then puts it together."""
        banks = sorted(shards.by_device(self.bank).items(), key=lambda item: item[0].id)
        held = {device: DeviceExperts(bank, self._pinned.get(device)) for device, bank in banks}
        try:
            yield held
        finally:
            if held:
                self.bank = shards.join({d: x.bank for d, x in held.items()}, self._sharding)

    @contextmanager
    def filling(self) -> Iterator[ExpertSink]:
        """Yields the function to which a loader hands every expert."""
        with self.by_device() as held:
            yield lambda matrix, device, *piece: held[device].write(matrix, *piece)

    def replace(self, matrices: Matrices) -> None:
        """Takes new values from whole matrices [layers, experts, ...] of NumPy arrays."""
        like = jax.tree.leaves(self.matrices)[0]
        with self.filling() as sink:
            for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
                experts = range(like.shape[1])[index[1]]
                for matrix, layer, i in np.ndindex(len(matrices), like.shape[0], len(experts)):
                    one = itemgetter((slice(layer, layer + 1), slice(experts[i], experts[i] + 1)))
                    sink(matrix, device, layer, i, jax.tree.map(one, matrices[matrix]))

    def _blank(self, abstract: ExpertBank, device: jax.Device, pinned: bool) -> ExpertBank:
        def zeros(x: Any) -> Array:
            return jnp.zeros(self._sharding.shard_shape(x.shape), x.dtype, device=device)

        bank = jax.tree.map(zeros, abstract)
        layers, experts = bank.expert_map.shape
        in_order = np.tile(np.arange(experts, dtype=np.int32), (layers, 1))
        bank = bank.replace(expert_map=jax.device_put(in_order, device))
        if not pinned:
            return bank

        def pin(x: Any) -> PinnedArray:
            return PinnedArray((layers, bank.offloaded, *x.shape[2:]), x.dtype, device)

        self._pinned[device] = arrays = jax.tree.map(pin, self.matrices)
        addresses = np.array([[array.address] for array in jax.tree.leaves(arrays)], np.uint64)
        return bank.replace(host=jax.device_put(addresses.view(np.uint32), device))


class DeviceExperts:
    """Reads and writes the experts in one device's bank.

    `matrix` is 0 for gate_up and 1 for down. Experts are numbered from the device's first.
    """

    def __init__(self, bank: ExpertBank, pinned: Any) -> None:
        self.bank, self._pinned = bank, pinned  # `Matrices` of `PinnedArray`, or None
        # JAX cannot know that a trainer's program still reads pinned memory. A copy on the device
        # is queued behind any such program, so reading the copy waits for it.
        self.expert_map = np.array(_copied(bank.expert_map) if pinned else bank.expert_map)

    def write(self, matrix: int, layer: int, first: int, packed: Grouped) -> None:
        """Stores the experts of `packed` [1, n, ...], from `first` on."""
        packed = jax.device_put(packed, self.bank.expert_map.device)
        locations = self.expert_map[layer, first : first + packed.shape[1]]
        resident = self.bank.resident
        # Consecutive experts that are also adjacent in memory are copied together.
        cuts = 1 + np.flatnonzero((np.diff(locations) != 1) | (locations[1:] == resident))
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(locations)]):
            location, rows = int(locations[start]), range(start, stop)
            if location < resident:
                self._copy("slots", matrix, (0, self.bank.slot_of(layer, location)), packed, rows)
            elif self._pinned:
                leaves = map(jax.tree.leaves, (self._pinned[matrix], packed))
                for array, source in zip(*leaves, strict=True):
                    array.write((layer, location - resident), source, rows)
            else:
                self._copy("host", matrix, (layer, location - resident), packed, rows)

    def patch(self, matrix: int, layer: int, expert: int, packed: Grouped, mask: Any) -> None:
        """Stores one expert or, if there is a `mask`, only those bits of it that are set there."""
        if mask is not None:
            packed = pieces.place(self.read(matrix, layer, expert), packed, (0, 0), mask)
        self.write(matrix, layer, expert, packed)

    def read(self, matrix: int, layer: int, expert: int) -> Grouped:
        """Returns a copy [1, 1, ...] of one expert, on the device."""
        location, resident = int(self.expert_map[layer, expert]), self.bank.resident
        if location < resident:
            return _take(self.bank.slots[matrix], (0, self.bank.slot_of(layer, location)))
        row = slice(location - resident, location - resident + 1)
        on_host = jax.tree.map(itemgetter((slice(None), row)), self._offloaded(matrix, layer))
        return jax.block_until_ready(jax.device_put(on_host, self.bank.expert_map.device))

    def hashes(self, matrix: int) -> Any:
        """Returns what `hash_experts` would for the matrix [layers, E, ...], were it resident."""
        in_slots, resident = hash_experts(self.bank.slots[matrix]), self.bank.resident

        def of_layer(layer: int) -> Any:
            first = self.bank.slot_of(layer, 0) if resident else 0

            def in_order(slots: np.ndarray, rows: np.ndarray) -> np.ndarray:
                by_location = np.concatenate([slots[0, first : first + resident], rows[0]])
                return by_location[self.expert_map[layer]]

            on_host = jax.device_put(self._offloaded(matrix, layer), self.bank.expert_map.device)
            return jax.tree.map(in_order, in_slots, hash_experts(on_host))

        return jax.tree.map(lambda *x: np.stack(x), *map(of_layer, range(len(self.expert_map))))

    def _offloaded(self, matrix: int, layer: int) -> Grouped:
        """Returns the layer's rows of host memory [1, offloaded, ...], which may be a view."""
        if not self._pinned:
            return jax.tree.map(lambda x: x[layer, None], self.bank.host[matrix])
        return jax.tree.map(lambda x: x.values[layer, None], self._pinned[matrix])

    def _copy(
        self, field: str, matrix: int, index: tuple[int, int], packed: Any, rows: range
    ) -> None:
        # Waiting keeps pieces from piling up.
        matrices = list(jax.block_until_ready(getattr(self.bank, field)))
        matrices[matrix] = _copy_experts(matrices[matrix], index, packed, rows.start, rows.stop)
        self.bank = self.bank.replace(**{field: tuple(matrices)})


@partial(loading_jit, donate_argnames="target")
def _copy_experts(
    target: Any, index: tuple[Array, Array], source: Any, start: Array, stop: Array
) -> Any:
    """Copies `source[0, start:stop]`. Its bounds are data, so one program serves every run."""

    def copy(row: Array, target: Any) -> Any:
        return pieces.place(target, _take(source, (0, row)), (index[0], index[1] + row - start))

    return lax.fori_loop(start, stop, copy, target)


@loading_jit
def _copied(x: Array) -> Array:
    return jnp.copy(x)


@loading_jit
def _take(source: Any, index: tuple[Array, Array]) -> Any:
    def take(x: Array) -> Array:
        return lax.dynamic_slice(x, index + (0,) * (x.ndim - 2), (1, 1, *x.shape[2:]))

    return jax.tree.map(take, source)


class PinnedArray:
    """Holds a host array that a GPU reads and writes in place. It is pinned in the background."""

    def __init__(self, shape: Sequence[int], dtype: Any, device: jax.Device) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)  # a child process would get a copy of every locked page
        with contextlib.suppress(OSError):  # huge pages halve the time, but a kernel may lack them
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.values = np.frombuffer(memory, dtype).reshape(shape)
        self.address = self.values.ctypes.data
        self._context = driver.device_context(device.local_hardware_id)
        pinning = ThreadPoolExecutor(1, "dsv4-pinning")
        self._pinned = pinning.submit(self._pin, memory)
        pinning.shutdown(wait=False)

    def write(self, index: tuple[int, ...], source: jax.Array, rows: range) -> None:
        """Copies `source[0, rows]` from the GPU to the rows from `values[index]` on."""
        self._pinned.result()
        target = self.values[index]
        start = source.block_until_ready().unsafe_buffer_pointer() + rows.start * target.nbytes
        with driver.using(self._context):
            driver.copy(target.ctypes.data, start, len(rows) * target.nbytes)

    def _pin(self, memory: mmap.mmap) -> None:
        # The driver would fault the pages in itself, but on one thread and holding its lock.
        pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
        parts = np.array_split(pages, -(-len(memory) // _TOUCHED_AT_ONCE))
        with ThreadPoolExecutor(_TOUCHING_THREADS) as pool:
            list(pool.map(lambda part: np.copyto(part, 0), parts))
        with driver.using(self._context):
            driver.pin(self.address, len(memory))
        weakref.finalize(self, _unpin, self._context, self.values).atexit = False


def _unpin(context: driver.Context, values: np.ndarray) -> None:
    with driver.using(context):
        driver.unpin(values.ctypes.data)
