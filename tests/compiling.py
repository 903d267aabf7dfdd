"""For the tests' own programs that run a few times at most. The engine's are never made here."""

import functools

import jax
from jax.interpreters import partial_eval

# Machine code that is left unoptimised takes half as long to make. XLA's own passes are the same.
UNOPTIMISED = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}

quick_jit = functools.partial(jax.jit, compiler_options=UNOPTIMISED)


def equations(jaxpr):
    """The operations outside kernels."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name not in ("pallas_call", "mpmd_map", "core_map"):
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)


def without_dead_code(jaxpr):
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def primitives(jaxpr):
    return {equation.primitive.name for equation in equations(jaxpr)}


def bitcasts_between_widths(jaxpr):
    """XLA can get these wrong on a GPU: see `pallas_kernels/formats/numbers.py`."""
    casts = (each for each in equations(jaxpr) if each.primitive.name == "bitcast_convert_type")
    return [each for each in casts if each.invars[0].aval.shape != each.outvars[0].aval.shape]
