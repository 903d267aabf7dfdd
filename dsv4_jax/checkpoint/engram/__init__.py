"""Keeps Engram's tables on the host. Only the rows that a step needs go to the device."""

from dsv4_jax.checkpoint.engram.sources import (
    checked_tables,
    dummy_tables,
    stored_tables,
    updated_tables,
)
from dsv4_jax.checkpoint.engram.tables import EngramTables
from dsv4_jax.checkpoint.engram.vocabulary import find_token_map

__all__ = [
    "EngramTables",
    "checked_tables",
    "dummy_tables",
    "find_token_map",
    "stored_tables",
    "updated_tables",
]
