"""Holds, prints and saves the benchmarks' results."""

import json
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

from dsv4_jax.backends.selection import is_hopper
from dsv4_jax.config.saving import write_lines
from dsv4_jax.runtime.jax_setup import start_device, use_compilation_cache


@dataclass(frozen=True)
class Result:
    """Holds one measurement, and the target that it should meet, if it has one."""

    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def target(self) -> float | None:
        return self.at_most if self.at_least is None else self.at_least

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


def require_hopper(memory_share: float = 0.9) -> None:
    """Starts JAX with `memory_share` of the device, and raises unless that is a Hopper GPU."""
    use_compilation_cache()
    if not is_hopper(device := start_device(memory_share)):
        raise ValueError(f"The benchmarks need a Hopper GPU, and JAX sees {device.device_kind}.")


def show(results: list[Result]) -> None:
    table = Table("Case", "Value", "Unit", "Target", title=jax.devices()[0].device_kind, box=None)
    for result in results:
        outcome = "met" if result.met else "not met"
        target = "" if result.target is None else f"{result.target:g} {outcome}"
        table.add_row(result.name, f"{result.value:,.2f}", result.unit, target)
    Console(width=120).print(table)


def save(results: list[Result], path: Path) -> None:
    keys = "name", "value", "unit", "target", "met"
    cases = [{key: getattr(result, key) for key in keys} for result in results]
    report = {"device": jax.devices()[0].device_kind, "cases": cases}
    write_lines(path, [json.dumps(report, indent=1, default=np.generic.item)], overwrite=True)
