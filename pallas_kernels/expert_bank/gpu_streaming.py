"""Streams each layer's offloaded experts to the GPU while the layer before is computed.

A kernel that copied would hold multiprocessors which the products count on, so the copy engine
does it, on a stream of its own. Two custom calls queue the copies, and tie that stream to XLA's by
events. They run as the step is launched; it is the device that waits, and not the host.
"""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.expert_bank.reference import STAGING_BUFFERS, ExpertBank, Matrices
from pallas_kernels.hopper import driver
from pallas_kernels.hopper.custom_calls import Buffer, custom_call, in_place


def start(bank: ExpertBank, layers: range) -> Matrices:
    """Queues the copy of the first of `layers`. Returns the bank's slots."""
    staging = bank.slot_of(0, bank.resident)
    numbers = jnp.array([layers.start, layers.stop, bank.offloaded, staging], jnp.uint32)
    return in_place(_start, bank.slots, jnp.concatenate([numbers, bank.host.ravel()]))


def await_layer(slots: Matrices, after: Array) -> Matrices:
    """Makes the device wait for this layer's copy after computing `after`, and queues the next."""
    return in_place(_await_layer, slots, after)


@dataclass
class _Transfer:
    """Holds what remains to be copied in the step that is being launched."""

    layers: range
    offloaded: int
    staging: int  # the first slot of the first buffer
    addresses: list[int]  # of the host's arrays

    def queue_next(self, compute: driver.Stream, slots: list[Buffer]) -> None:
        layer, self.layers = self.layers[0], self.layers[1:]
        copies = _copy_stream(compute)
        driver.wait_for_stream(copies, compute)  # until the buffer's last readers have finished
        first_slot = self.staging + layer % STAGING_BUFFERS * self.offloaded
        for array, address in zip(slots, self.addresses, strict=True):
            expert_bytes = 4 * int(np.prod(array.shape[2:]))
            size = self.offloaded * expert_bytes
            target = array.address + first_slot * expert_bytes
            driver.copy_async(target, address + layer * size, size, copies)


_transfers: dict[int, _Transfer] = {}  # by the address of a bank's slots
_copy_stream = functools.cache(lambda compute: driver.new_stream())


@custom_call
def _start(compute: driver.Stream, buffers: list[Buffer]) -> None:
    *slots, description = buffers
    # The addresses cannot be constants of the program, which is kept between runs.
    words = np.empty(description.shape, np.uint32)
    driver.copy_async(words.ctypes.data, description.address, words.nbytes, compute)
    driver.synchronize(compute)
    first, stop, offloaded, staging = words[:4].tolist()
    transfer = _Transfer(range(first, stop), offloaded, staging, words[4:].view("u8").tolist())
    _transfers[slots[0].address] = transfer
    transfer.queue_next(compute, slots)


@custom_call
def _await_layer(compute: driver.Stream, buffers: list[Buffer]) -> None:
    *slots, _ = buffers
    driver.wait_for_stream(compute, _copy_stream(compute))
    if (transfer := _transfers[slots[0].address]).layers:
        transfer.queue_next(compute, slots)
    else:
        del _transfers[slots[0].address]
