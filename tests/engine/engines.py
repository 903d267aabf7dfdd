"""The one table of whole engines on the tiny checkpoints.

Each bucket of each row takes 5 to 25 seconds to compile, which is most of the suite's time. So an
engine that is not listed here is refused. Before adding one, see whether a sublayer, the NumPy
device in `simulated.py`, or a listed engine with a smaller capacity can show the fault.
"""

import copy
import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import pytest

from dsv4_jax import LLM
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.engine.core import Engine
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from dsv4_jax.runtime.fit.weights import Weights
from dsv4_jax.tiers import Tier
from pallas_kernels.ops import Ops
from tests.goldens import FAMILIES, golden_folder
from tests.parallel.meshes import MIXED

SMALL, STREAMED, WHOLE = 16, 64, 656  # buckets; the largest takes any golden in one step
SLOTS, PAGES = 4, 6
HEADS = {"mtp": "mtp", "dspark": "dspark", **FAMILIES, "v41-short": "dspark"}
# These round, and always load their draft head, so that one step serves with drafts and without.
ALWAYS_DRAFTING = "v41-short", "glm", "v32"
DRAFTS = {name: {"mtp": 3, "dspark": 5}[head] for name, head in HEADS.items()}
MESHES = {
    "v41": Layout(tensor=4, context=2),
    "glm": Layout(context=4),
    "v32": Layout(data=2, tensor=2, expert_parallel=True),
}
SPLITS = {
    "1:1": Layout(ffn=1),
    "2:1": Layout(data=2, ffn=1),
    "2:2": Layout(tensor=2, ffn=2),
    "4:2": Layout(data=2, context=2, ffn=2),
    "4:1": Layout(context=2, tensor=2, ffn=1),  # no group of shards divides the FFN side
}
SPLIT_SHARDS = Layout(context=2, ffn=2)
BANKS = {"replicas": Layout(data=2, tensor=2), "ffn": Layout(tensor=2, ffn=2)}


class Setup(NamedTuple):
    model: str  # a name that `golden_folder` takes
    dtype: str
    layout: Layout = ONE_DEVICE
    drafts: int = 0
    rows: int = WHOLE
    pages: int = PAGES
    offloaded: int = 0  # experts of each layer
    returns: bool = False  # its experts and picks, from every step


def split(name, layout):
    return Setup(name, "float32", layout, DRAFTS[name] * (name == "v41"), STREAMED, pages=12)


RETURNING = {
    "drafts": Setup("mtp", "float32", drafts=DRAFTS["mtp"], rows=SMALL, returns=True),
    "mesh": Setup("mtp", "float32", MIXED, rows=SMALL, returns=True),
    "split": Setup("mtp", "float32", SPLITS["2:1"], rows=STREAMED, returns=True),
    "upper layers": Setup("v41-short", "auto", returns=True),
}
ENGINES = {
    # V4, with each draft head, and on a mesh of every axis.
    *(Setup(name, dtype) for name in ("mtp", "dspark") for dtype in ("float32", "auto")),
    *(Setup(name, "float32", drafts=DRAFTS[name]) for name in ("mtp", "dspark")),
    Setup("mtp", "float32", MIXED),
    # The other families: against their goldens, against themselves, and on one mesh each.
    *(Setup(name, "float32") for name in FAMILIES),
    *(Setup(name, "auto", drafts=DRAFTS[name]) for name in ALWAYS_DRAFTING),
    Setup("v41", "auto"),
    *(Setup(name, "float32", MESHES[name], DRAFTS[name]) for name in FAMILIES),
    Setup("glm", "auto", Layout(context=2), DRAFTS["glm"]),
    # Steps that return their choices. CI runs the first.
    *RETURNING.values(),
    # The FFN split. CI runs two of the first ten.
    *(split(name, layout) for name in ("mtp", "glm") for layout in SPLITS.values()),
    split("v41", SPLIT_SHARDS),
    # Offloaded experts, and the resident ones that they are compared with.
    *(Setup(name, "auto", rows=STREAMED, offloaded=5) for name in ("window", "v41-short")),
    Setup("glm", "auto", drafts=DRAFTS["glm"], rows=STREAMED, offloaded=5),
    Setup("window", "auto"),
    *(Setup("window", "auto", x, rows=SMALL, offloaded=n) for x in BANKS.values() for n in (0, 3)),
}


def keywords_for(layout):
    return {
        "data_parallel_size": layout.data,
        "decode_context_parallel_size": layout.context,
        "tensor_parallel_size": layout.tensor,
        "enable_expert_parallel": layout.expert_parallel,
        "ffn_parallel_size": layout.ffn,
    }


@functools.cache
def loaded(setup):
    """The engine whose weights all tests share. An update would make their order matter."""
    llm = load(setup)
    llm.engine.runner.apply_update = lambda: pytest.fail("Update an engine from `load` instead.")
    return llm


def load(setup):
    """An engine with weights of its own. It still shares the compiled programs."""
    assert setup in ENGINES, f"{setup} is not in the table of engines"
    drafting = {"method": HEADS.get(setup.model), "num_speculative_tokens": setup.drafts}
    drafting["enable_adaptive_verification"] = False  # or its steps would depend on the clock
    llm = LLM(
        golden_folder(setup.model),
        dtype=setup.dtype,
        max_num_seqs=SLOTS,
        max_num_batched_tokens=setup.rows,
        num_gpu_blocks_override=setup.pages,
        speculative_config=drafting if setup.drafts else None,
        cpu_offload_gb=gib_for(setup.model, setup.offloaded) if setup.offloaded else None,
        enable_traces=bool(setup.offloaded),
        enable_return_routed_experts=setup.returns,
        enable_return_picks=setup.returns,
        **keywords_for(setup.layout),
    )
    assert llm.engine.capacity.offloaded == setup.offloaded
    return llm


def gib_for(name, experts):
    """The `cpu_offload_gb` that sends so many experts of each layer to the host."""
    checkpoint = open_checkpoint(golden_folder(name))
    model = Model(checkpoint.config, jnp.bfloat16, Ops())
    return Weights.of(model, checkpoint.storages(model.dtype)).on_host(experts) / 2**30


def new_engine(setup, stores=(), runner=None, **changes):
    """A new scheduler on that engine's runner, or on another. `changes` can only shrink it."""
    llm = copy.copy(loaded(setup))
    runner, capacity = runner or llm.engine.runner, llm.engine.capacity
    tiers = llm._keyed([Tier(store) for store in stores], runner)
    llm.engine = Engine(runner, dataclasses.replace(capacity, **changes), tiers, None, seed=0)
    return llm
