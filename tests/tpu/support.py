"""The shared cases that have TPU kernels, the interpreter, and the compiler."""

import contextlib
import importlib.util
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.formats.tpu import arranged
from pallas_kernels.ops import Ops, all_kernels
from tests.pallas_kernels import cases
from tests.pallas_kernels.family_cases import FAMILY_CASES

TPU_OPS = all_kernels("tpu")
CASES = {
    name: case for name, case in (cases.CASES | FAMILY_CASES).items() if case.op in TPU_OPS.kernels
}
WITHOUT_A_TPU = [pytest.mark.tpu_absent, pytest.mark.slow, cases.needs_mosaic]


def _is_offline():
    routes = Path("/proc/self/net/route")
    return routes.exists() and not routes.read_text().splitlines()[1:]


needs_libtpu = pytest.mark.skipif(
    not (importlib.util.find_spec("libtpu") and _is_offline()),
    reason="needs the tpu extra, and to be run by scripts/offline",
)


OTHER_SIZES = pytest.mark.exhaustive(reason="CI runs this at one size or format for each kernel")


def quick(values, *chosen):
    """Parameters by name, of which CI takes only the chosen."""
    assert set(chosen) <= set(values)
    return [pytest.param(x, marks=[OTHER_SIZES] * (x not in chosen)) for x in values]


@contextlib.contextmanager
def interpreted():
    """Scratch starts as NaN, a copy happens only when it is waited for, and a race fails."""
    options = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")
    found, detector = [], interpret_pallas_call.RaceDetectionState

    class Recording(detector):
        """A race does not raise, and each launch forgets those of the one before."""

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            found.append(self)

    with pytest.MonkeyPatch.context() as patch, pltpu.force_tpu_interpret_mode(options):
        patch.setattr(interpret_pallas_call, "RaceDetectionState", Recording)
        try:
            yield
            jax.effects_barrier()
        finally:
            pltpu.reset_tpu_interpret_mode_state()
    assert found, "no kernel was launched"
    assert not any(launch.races_found for launch in found), "a kernel has a race"


def kernel(case):
    return partial(getattr(TPU_OPS, case.op), **case.options)


def assert_matches(case, args):
    def parts(op):
        result = jax.jit(lambda *args: case.defined(op(*args), *args))(*args)
        return [np.asarray(x, np.float32).reshape(len(x), -1) for x in jax.tree.leaves(result)]

    ours = parts(lambda *args: kernel(case)(*arranged(args)))
    reference = parts(partial(getattr(Ops, case.op), **case.options))
    for got, expected in zip(ours, reference, strict=True):
        assert np.abs(expected).max() > 0
        error, size = (np.linalg.norm(x, axis=1) for x in (got - expected, expected))
        worst = np.argmax(np.nan_to_num(error - case.tolerance * size, nan=np.inf))
        assert error[worst] <= case.tolerance * size[worst], f"row {worst}"
