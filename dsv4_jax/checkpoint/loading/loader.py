"""Streams parameters from their source to the devices that hold them, a piece at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from rich import progress as bars
from rich.console import Console

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.inventory import Inventory
from dsv4_jax.checkpoint.loading import pieces, shards
from dsv4_jax.checkpoint.loading.host_memory import Buffers, loading_jit
from dsv4_jax.checkpoint.loading.pieces import Piece
from dsv4_jax.checkpoint.loading.pipeline import Job, run_jobs
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Placement, Storage, by_name, specs_of
from pallas_kernels.formats.weights import Grouped

Tree = Any  # `Params`, or a part of them

# Takes routed experts as (matrix, device, layer, first_expert, packed). `matrix` is 0 for gate_up
# and 1 for down, `layer` counts the layers that have experts, and `first_expert` counts within the
# shard of `device`. `packed` is on that device, with the leading axes [1, experts].
ExpertSink = Callable[[int, jax.Device, int, int, Grouped], None]


class Source(ABC):
    """Gives parameters, or their shards, as packed pieces. Many threads may read at once.

    `held` is the format that a parameter has on the device, which may differ from the files'.
    """

    @abstractmethod
    def read(self, spec: ParamSpec, held: Storage, piece: Piece) -> Any:
        """Returns the piece in the parameter's own type, on this thread's default device."""

    def cut(self, spec: ParamSpec, held: Storage) -> list[Piece]:
        """Returns pieces of one shape that cover `spec`, in the order that is best to read."""
        return pieces.cut_stack(spec, held, pieces.PIECE_BYTES)

    def error(self, spec: ParamSpec, cause: str) -> CheckpointError:
        return CheckpointError(f"Parameter {spec.name} {cause}.")


class TensorSource(Source):
    """Reads and packs the tensors of an inventory that has been checked."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._buffers = inventory, Buffers()

    def read(self, spec: ParamSpec, held: Storage, piece: Piece) -> Any:
        arrays = pieces.read_piece(spec, held, piece, self._inventory, self._buffers.empty)
        return pieces.pack_piece(spec, held, arrays)

    def error(self, spec: ParamSpec, cause: str) -> CheckpointError:
        return self._inventory[spec.names(0)[0]].error(cause)


@dataclass(eq=False)
class _Shard:
    """Gathers the pieces of one distinct shard of a parameter, on the first of its devices."""

    spec: ParamSpec
    held: Storage
    source: Source
    devices: list[jax.Device]  # each gets a copy
    pieces: list[Piece]
    loaded: Any = None

    def job(self, piece: Piece, take: Callable[[Piece, Any], None]) -> Job:
        nbytes = pieces.piece_bytes(self.spec, self.held, piece)
        return Job(nbytes, partial(self._read, piece), partial(take, piece))

    def place(self, piece: Piece, packed: Any) -> None:
        if len(self.pieces) == 1:
            self.loaded = packed
            return
        jax.block_until_ready(self.loaded)  # keeps pieces from piling up behind a slow device
        self.loaded = pieces.place(self.loaded, packed, pieces.start_of(self.spec, piece))

    def hand_over(self, sink: ExpertSink, matrix: int, piece: Piece, packed: Any) -> None:
        """Gives `sink` a piece of the expert bank, once for each device that holds the shard."""
        for device in self.devices:
            copy = jax.device_put(packed, device)
            sink(matrix, device, piece.layers.start, piece.items.start, copy)

    def _read(self, piece: Piece) -> Any:
        with jax.default_device(device := self.devices[0]):
            packed = jax.device_put(self.source.read(self.spec, self.held, piece), device)
        if piece is self.pieces[0] and self.loaded is not None:
            # Compiling on this thread overlaps with other work, and `place` then finds it cached.
            pieces.place.lower(self.loaded, packed, pieces.start_of(self.spec, piece)).compile()
        return jax.block_until_ready(packed)


def load_params(
    description: Tree,
    storages: Mapping[str, Storage],
    sources: Mapping[str, Source],
    shardings: Tree,
    *,
    progress: bool,
    offload: ExpertSink | None = None,
) -> Tree:
    """Loads what this process's devices hold, and reads each shard of that once.

    `storages` and `sources` are by name. Parameters of the expert bank go to `offload`, after all
    the others, and are None in the result.
    """
    targets = by_name(description, shardings)
    shards_of = {
        spec: _local_shards(spec, storages[spec.name], sources[spec.name], targets[spec.name])
        for spec in specs_of(description)
    }
    banked = [shards_of.pop(x) for x in list(shards_of) if x.placement is Placement.EXPERT_BANK]
    resident = [shard for local in shards_of.values() for shard in local]
    _allocate([shard for shard in resident if len(shard.pieces) > 1])
    jobs = _resident_jobs(resident) + (_offloaded_jobs(banked, offload) if offload else [])
    run_with_progress("Loading weights", jobs, shown=progress)

    def assemble(leaf: ParamSpec | np.ndarray, sharding: NamedSharding) -> Any:
        if not isinstance(leaf, ParamSpec):
            return shards.from_host(leaf, sharding)
        if leaf.placement is Placement.EXPERT_BANK:
            return None
        if not sharding.addressable_devices:
            return shards.elsewhere(pieces.packed_type(leaf, storages[leaf.name]), sharding)
        copies = {d: jax.device_put(x.loaded, d) for x in shards_of[leaf] for d in x.devices}
        return shards.join(copies, sharding)

    return jax.block_until_ready(jax.tree.map(assemble, description, shardings))


def run_with_progress(title: str, jobs: Sequence[Job], *, shown: bool) -> None:
    """Runs the jobs, under a progress bar if that is to be `shown` and stderr is a terminal."""
    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn()
    console = Console(stderr=True)
    hidden = not (shown and console.is_terminal)
    with bars.Progress(title, *columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=sum(job.nbytes for job in jobs))
        run_jobs(jobs, partial(bar.advance, task))


def _local_shards(
    spec: ParamSpec, held: Storage, source: Source, sharding: NamedSharding
) -> list[_Shard]:
    local = shards.local_shards(spec, sharding)
    for shard in local:
        is_cut = shard.whole and spec.form is Form.DENSE
        if is_cut and held is Storage.FP8 and shard.joined[0] % spec.block[0]:
            raise source.error(
                spec,
                f"cannot be shared out in parts of {shard.joined[0]} rows: its FP8 scales are for "
                f"{spec.block[0]} each. Use a smaller tensor_parallel_size",
            )
    return [_Shard(x, held, source, devices, source.cut(x, held)) for x, devices in local.items()]


def _allocate(stacks: list[_Shard]) -> None:
    """Makes room for whole shards before any scratch is taken, which would leave holes between."""
    for device in dict.fromkeys(shard.devices[0] for shard in stacks):
        on_device = [shard for shard in stacks if shard.devices[0] == device]
        types, tree = jax.tree.flatten([pieces.packed_type(x.spec, x.held) for x in on_device])
        with jax.default_device(device):
            arrays = jax.device_put(_zeros(tuple(types)), device)
        for shard, blank in zip(on_device, jax.tree.unflatten(tree, arrays), strict=True):
            shard.loaded = blank


@partial(loading_jit, static_argnames="types")
def _zeros(types: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    return [jnp.zeros_like(x) for x in types]


def _resident_jobs(resident: list[_Shard]) -> list[Job]:
    """Returns the jobs, each shard's first piece first, so that programs compile in parallel."""
    # A shard of one piece stays where it lands, so those go first, while there is little scratch.
    ordered = sorted(resident, key=lambda shard: len(shard.pieces) > 1)
    firsts = [shard.job(shard.pieces[0], shard.place) for shard in ordered]
    return firsts + [x.job(piece, x.place) for x in ordered for piece in x.pieces[1:]]


def _offloaded_jobs(matrices: list[list[_Shard]], sink: ExpertSink) -> list[Job]:
    """Returns the bank's jobs in expert order, as later experts' memory is still being pinned."""
    numbered = [
        (piece.items.start, shard.job(piece, partial(shard.hand_over, sink, matrix)))
        for matrix, matrix_shards in enumerate(matrices)
        for shard in matrix_shards
        for piece in shard.pieces
    ]
    return [job for _, job in sorted(numbered, key=lambda pair: pair[0])]
