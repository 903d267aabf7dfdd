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
from dsv4_jax.checkpoint.layout import Form, Stack, Storage, stacks_of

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
    storages = inventory.check(stacks_of(description))
    held = {stack: pieces.held_as(stack, storage, dtype) for stack, storage in storages.items()}
    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn()
    console = Console(stderr=True)
    hidden = not (progress and console.is_terminal)
    with bars.Progress(
        "Loading weights", *columns, console=console, transient=True, disable=hidden
    ) as bar:
        sizes = (
            pieces.stack_bytes(shard, held[stack])
            for stack, sharding in zip(*map(jax.tree.leaves, (description, shardings)), strict=True)
            if isinstance(stack, Stack)
            for shard in shards.local_shards(stack, sharding)
        )
        advance = partial(bar.advance, bar.add_task("", total=sum(sizes)))

        def load(leaf: Stack | np.ndarray, sharding: NamedSharding) -> Any:
            if not isinstance(leaf, Stack):
                return shards.from_host(leaf, sharding)
            return load_stack(leaf, held[leaf], inventory, sharding, advance)

        return jax.block_until_ready(jax.tree.map(load, description, shardings))


def load_stack(
    stack: Stack,
    held: Storage,
    inventory: Inventory,
    sharding: NamedSharding,
    advance: Callable[[float], None] = lambda size: None,
) -> Any:
    if not sharding.addressable_devices:
        return shards.elsewhere(pieces.packed_type(stack, held), sharding)
    placed: dict[jax.Device, Any] = {}
    for shard, devices in shards.local_shards(stack, sharding).items():
        is_cut = shard.whole and stack.form is Form.DENSE
        if is_cut and held is Storage.FP8 and shard.joined[0] % stack.block[0]:
            raise inventory[stack.names(0)[0]].error(
                f"cannot be shared out in parts of {shard.joined[0]} rows: its FP8 scales are for "
                f"{stack.block[0]} each. Use a smaller tensor_parallel_size"
            )
        with jax.default_device(devices[0]):
            loaded = _load_shard(shard, held, inventory, advance)
        placed |= {device: jax.device_put(loaded, device) for device in devices}
    return shards.join(placed, sharding)


def _load_shard(
    stack: Stack, held: Storage, inventory: Inventory, advance: Callable[[float], None]
) -> Any:
    cuts = pieces.cut_stack(stack, held)
    whole = None
    for piece in cuts:
        arrays = pieces.read_piece(stack, held, piece, inventory)
        # Reading overlaps the device's work on the piece before, but never runs further ahead.
        jax.block_until_ready(whole)
        packed = pieces.pack_piece(stack, held, arrays)
        advance(pieces.stack_bytes(stack, held) / len(cuts))
        if len(cuts) == 1:
            return packed
        if whole is None:
            cut = len(piece.items) < pieces.item_count(stack)
            whole = _zeros(packed, stack.shape[: cut + (stack.form is not Form.EMBEDDING)])
        whole = pieces.place(whole, packed, pieces.start_of(stack, piece))
    return whole


@partial(jax.jit, static_argnames="leading")
def _zeros(piece: Any, leading: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(leading + x.shape[len(leading) :], x.dtype), piece)
