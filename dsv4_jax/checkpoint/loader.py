"""Streams checked tensors to the device, a piece at a time, and packs them there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from rich import progress as bars
from rich.console import Console

from dsv4_jax.checkpoint import pieces, shards
from dsv4_jax.checkpoint.inventory import Inventory
from dsv4_jax.checkpoint.layout import Form, ParamSpec, Storage, specs_of

Tree = Any  # `Params`, or a part of them


def load_params(
    description: Tree,
    inventory: Inventory,
    dtype: DTypeLike,
    shardings: Tree,
    *,
    progress: bool,
) -> Tree:
    """Reads only what this process's devices hold, and each shard of that once."""
    storages = inventory.check(specs_of(description))
    held = {spec: pieces.held_as(spec, storage, dtype) for spec, storage in storages.items()}
    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn()
    console = Console(stderr=True)
    hidden = not (progress and console.is_terminal)
    with bars.Progress(
        "Loading weights", *columns, console=console, transient=True, disable=hidden
    ) as bar:
        sizes = (
            pieces.stack_bytes(shard, held[spec])
            for spec, sharding in zip(*map(jax.tree.leaves, (description, shardings)), strict=True)
            if isinstance(spec, ParamSpec)
            for shard in shards.local_shards(spec, sharding)
        )
        advance = partial(bar.advance, bar.add_task("", total=sum(sizes)))

        def load(leaf: ParamSpec | np.ndarray, sharding: NamedSharding) -> Any:
            if not isinstance(leaf, ParamSpec):
                return shards.from_host(leaf, sharding)
            return load_stack(leaf, held[leaf], inventory, sharding, advance)

        return jax.block_until_ready(jax.tree.map(load, description, shardings))


def load_stack(
    spec: ParamSpec,
    held: Storage,
    inventory: Inventory,
    sharding: NamedSharding,
    advance: Callable[[float], None] = lambda size: None,
) -> Any:
    if not sharding.addressable_devices:
        return shards.elsewhere(pieces.packed_type(spec, held), sharding)
    placed: dict[jax.Device, Any] = {}
    for shard, devices in shards.local_shards(spec, sharding).items():
        is_cut = shard.whole and spec.form is Form.DENSE
        if is_cut and held is Storage.FP8 and shard.joined[0] % spec.block[0]:
            raise inventory[spec.names(0)[0]].error(
                f"cannot be shared out in parts of {shard.joined[0]} rows: its FP8 scales are for "
                f"{spec.block[0]} each. Use a smaller tensor_parallel_size"
            )
        with jax.default_device(devices[0]):
            loaded = _load_shard(shard, held, inventory, advance)
        placed |= {device: jax.device_put(loaded, device) for device in devices}
    return shards.join(placed, sharding)


def _load_shard(
    spec: ParamSpec, held: Storage, inventory: Inventory, advance: Callable[[float], None]
) -> Any:
    cuts = pieces.cut_stack(spec, held)
    whole = None
    for piece in cuts:
        arrays = pieces.read_piece(spec, held, piece, inventory)
        # Reading overlaps the device's work on the piece before, but never runs further ahead.
        jax.block_until_ready(whole)
        packed = pieces.pack_piece(spec, held, arrays)
        advance(pieces.stack_bytes(spec, held) / len(cuts))
        if len(cuts) == 1:
            return packed
        if whole is None:
            cut = len(piece.items) < pieces.item_count(spec)
            whole = _zeros(packed, spec.shape[: cut + (spec.form is not Form.EMBEDDING)])
        whole = pieces.place(whole, packed, pieces.start_of(spec, piece))
    return whole


@partial(jax.jit, static_argnames="leading")
def _zeros(piece: Any, leading: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(leading + x.shape[len(leading) :], x.dtype), piece)
