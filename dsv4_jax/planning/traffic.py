"""Counts what a jaxpr sends between devices."""

from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params

from dsv4_jax.parallel.layout import Layout


def collective_bytes(jaxpr: Jaxpr, layout: Layout) -> int:
    """Returns the bytes that each device sends, and so receives, in all-gathers and all-to-alls."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("all_gather", "all_to_all"):
            devices = layout.size(*params["axis_name"])
            sent: list[Any] = [x.aval for x in equation.invars]
            size = sum(x.size * x.dtype.itemsize for x in sent)
            total += size * (devices - 1) // (devices if name == "all_to_all" else 1)
        inner = sum(collective_bytes(nested, layout) for nested in jaxprs_in_params(params))
        total += inner * (params["length"] if name == "scan" else 1)
    return total
