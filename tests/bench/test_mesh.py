"""One device's share of a mesh's step, with its collectives stood in for. Nothing here is run."""

import pytest

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.checkpoint.opening import open_checkpoint
from tests.compiling import equations
from tests.pallas_kernels.cases import needs_mosaic


@pytest.mark.lowering
@needs_mosaic
def test_a_share_has_its_own_experts_and_rows_and_no_collective():
    from dsv4_jax.bench.mesh import PRESET, Share, flash_mesh

    cut = {"num_hidden_layers": 3}
    config = open_checkpoint(PRESET, load_format="dummy", hf_overrides=cut).config
    share = Share(HOPPER.model(config, flash_mesh(8)))
    step = share.trace(share.requests)
    moe, found = step.args_info[0][0].moe, list(equations(step.jaxpr.jaxpr))
    assert (moe.down.shape[1], moe.router.shape[1]) == (32, 256)
    names = {each.primitive.name for each in found}
    assert not names & {"all_gather", "all_to_all", "ragged_all_to_all", "axis_index"}
    shapes = {x.aval.shape for each in found for x in each.outvars}
    assert {(8, 64, 512), (32, 64, 512)} & shapes == {(8, 64, 512)}  # the queries
