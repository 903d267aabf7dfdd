"""Says what loading and converting need of a checkpoint, and provides it for released tensors."""

from abc import ABC, abstractmethod
from typing import Any

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.inventory import Inventory
from dsv4_jax.checkpoint.loading import pieces
from dsv4_jax.checkpoint.loading.buffers import Buffers
from dsv4_jax.checkpoint.loading.pieces import Piece
from dsv4_jax.families.tensors.spec import ParamSpec, Storage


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
