import pytest

from dsv4_jax.config.layers import cut_into_runs
from dsv4_jax.families.registry import PRESETS, parse_config


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("deepseek-v4-flash", {}, [(0, [0], 2), (2, [4], 1), (3, [128, 4], 20)]),
        ("deepseek-v4-flash", {"num_hidden_layers": 16}, [(0, [0], 2), (2, [4, 128], 7)]),
        ("deepseek-v4-pro", {}, [(0, [128], 1), (1, [128, 4], 30)]),
    ],
)
def test_runs_cover_the_layers_with_the_shortest_patterns(preset, overrides, expected):
    runs = cut_into_runs(parse_config(PRESETS[preset], overrides=overrides).layers)
    ratios = [
        [each.compression.ratio if each.compression else 0 for each in run.pattern] for run in runs
    ]
    assert [(run.first, r, run.repeats) for run, r in zip(runs, ratios, strict=True)] == expected
