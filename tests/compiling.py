"""For the tests' own programs that run a few times at most. The engine's are never made here."""

import functools

import jax

# Machine code that is left unoptimised takes half as long to make. XLA's own passes are the same.
UNOPTIMISED = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}

quick_jit = functools.partial(jax.jit, compiler_options=UNOPTIMISED)
