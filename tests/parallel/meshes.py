"""Meshes of virtual CPU devices."""

import dataclasses

import jax
import pytest

from dsv4_jax.parallel.layout import Layout

MIXED = Layout(data=2, context=2, tensor=2, expert_parallel=True)

needs_eight = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices, as on a CPU")


def mesh_of(layout):
    return layout.mesh(jax.devices()[: layout.devices])


def label(layout):
    sizes, usual = dataclasses.asdict(layout).items(), dataclasses.asdict(Layout())
    return "-".join(f"{axis}={size}" for axis, size in sizes if size != usual[axis])
