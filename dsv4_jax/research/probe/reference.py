"""Holds the plain run of one engine, with which another is compared, and saves it as JSON Lines.

The first line says how the run was made, and each further line holds a prompt's `Reading`.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dsv4_jax.config.checks import error_context
from dsv4_jax.config.saving import File, write_lines
from dsv4_jax.research.probe.rig import OUTPUTS, Reading, Rig
from dsv4_jax.research.records.examples import token_ids
from dsv4_jax.research.records.files import read_records, stored_fields
from dsv4_jax.research.runs import as_bytes, read_array

FORMAT, VERSION = "dsv4-probe", 1
BITS = "<u4"
LONGEST_SHOWN = 60  # characters of a value that an error quotes


@dataclass(frozen=True)
class Reference:
    """Holds an engine's plain readings, and all that their bits depend on."""

    name: str  # what a message calls it
    made_with: dict[str, str]  # as `Rig.made_with`
    readings: list[Reading]

    @classmethod
    def of(cls, rig: Rig, name: str) -> Self:
        return cls(name, rig.made_with, [*rig.plain.values()])

    def check(self, rig: Rig) -> None:
        """Raises ValueError unless the engine of `rig` promises the same bits."""
        for what, ours in rig.made_with.items():
            if (theirs := self.made_with.get(what)) != ours:
                is_short = max(len(ours), len(str(theirs))) <= LONGEST_SHOWN
                values = f": {theirs!r} there, and {ours!r} here" if is_short else ""
                raise ValueError(
                    f"{self.name} and this run differ in their {what}{values}. So their bits need "
                    "not be equal. Make both alike, or measure the gap with `dsv4 compare`."
                )

    def save(self, file: File, overwrite: bool) -> None:
        head = {"format": FORMAT, "version": VERSION, "prompts": len(self.readings)}
        records = [head | {"made_with": self.made_with}, *map(_fields, self.readings)]
        write_lines(file, map(json.dumps, records), overwrite)

    @classmethod
    def load(cls, file: File) -> Self:
        head, *records = read_records(file, "json")
        with error_context(head.where):
            fields = stored_fields(head, FORMAT, VERSION)
            if not isinstance(fields.get("made_with"), dict):
                raise ValueError("This is no reading that `dsv4 probe --save` wrote.")
        if not records or fields.get("prompts") != len(records):
            raise ValueError(f"{file} has {len(records)} of its {fields.get('prompts')} prompts.")
        readings = []
        for record in records:
            with error_context(f"{record.where} is damaged", KeyError, TypeError, ValueError):
                readings.append(_reading(record.value))
        return cls(str(file), fields["made_with"], readings)


def _fields(reading: Reading) -> dict[str, Any]:
    arrays = {"chosen": as_bytes(reading.chosen, BITS), "rows": as_bytes(reading.rows, BITS)}
    return {"tokens": reading.tokens, **arrays}


def _reading(fields: dict[str, Any]) -> Reading:
    tokens = list(token_ids("tokens", fields["tokens"]))
    chosen, rows = (read_array(name, fields[name], BITS) for name in ("chosen", "rows"))
    if chosen.shape != (len(tokens) - 1, 3) or np.shape(rows)[:-1] != (OUTPUTS,):
        raise ValueError("its arrays do not fit its tokens.")
    return Reading(tokens, len(tokens) - OUTPUTS, 0, chosen, rows)
