"""The released models on their slices, and the kernels at their sizes."""

from tests.tpu.support import CASES

FLASH = "deepseek-v4-flash"
SHARDED = {"tensor_parallel_size": 4, "enable_expert_parallel": True}
SERVED = {
    "flash-v6e": (FLASH, "v6e:4x4", {}),
    "v41-v7x": ("deepseek-v4.1-flash", "v7x:2x2x1", {}),
    "flash-v7x-context": (FLASH, "v7x:2x2x1", SHARDED | {"decode_context_parallel_size": 2}),
    "glm-v7x": ("glm-5.2-fp8", "v7x:2x2x2", {}),
    "flash-v6e-context": (FLASH, "v6e:4x4", SHARDED | {"decode_context_parallel_size": 4}),
    "flash-v7x": (FLASH, "v7x:2x2x1", {}),
}
# The step in CI has V4's kernels for a v6e. These have each other format and kernel for a v7x.
IN_CI = [
    "flash-attention-all",
    "flash-grouped_linear-8bit-8",
    "flash-index_scores-decode",
    "glm-attention-16-heads",
    "glm-experts-4bit-40",
    "glm-index_scores-decode",
    "glm-top_k-1048576",
    "v41-attention-picked",
    "v41-index_scores-prefill-blocks",
    "v41-linear-8x5120to1792",
]
RELEASED = [name for name in CASES if not name.startswith("tiny")]
