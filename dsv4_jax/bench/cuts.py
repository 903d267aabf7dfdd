"""Lists the models that are benchmarked."""

from typing import Any

# Overrides that make Flash fit one GPU at its full width.
FLASH_CUTS = {"flash-64": {"n_routed_experts": 64}, "flash-16L": {"num_hidden_layers": 16}}
WHOLE_FLASH = "flash"  # with nothing cut, so that some experts lie in host memory
SMALL_MIXTURES = "qwen3-30b-a3b", "deepseek-v2-lite"  # presets that fit one GPU whole
# A cut is a model sized for one GPU. This gives each one's preset and its overrides.
CUTS: dict[str, tuple[str, dict[str, Any]]] = {
    WHOLE_FLASH: ("deepseek-v4-flash", {}),
    **{name: ("deepseek-v4-flash", overrides) for name, overrides in FLASH_CUTS.items()},
    "v4.1-64": ("deepseek-v4.1-flash", {"n_routed_experts": 64}),
    "glm-16": ("glm-5.2-fp8", {"n_routed_experts": 16}),
    **{name: (name, {}) for name in SMALL_MIXTURES},
}
