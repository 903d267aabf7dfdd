"""Parses the RoPE settings of a `config.json`, in the hub's spelling and in transformers 5's."""

import math
from dataclasses import replace

from dsv4_jax.config.fields import Fields
from dsv4_jax.config.rotary import LinearScaling, Llama3Scaling, Rotary, Yarn

# "dynamic" and "longrope" are left out: their frequencies change as a sequence grows, so cached
# rows would depend on how it was cut into steps.
_TYPES = "default", "linear", "llama3", "yarn"


def rotary(fields: Fields, channels: int) -> Rotary:
    """Returns the RoPE of a model whose layers all rotate `channels` channels alike."""
    settings, theta = section(fields), _theta(fields)
    for place in settings, fields:
        place.only("partial_rotary_factor", 1)
    match _type(settings, _TYPES):
        case "linear":
            return Rotary(channels, theta, LinearScaling(settings.number("factor")))
        case "llama3":
            return Rotary(channels, theta, _llama3(settings, _original_length(fields)))
        case "yarn":
            scaling = _yarn(settings, _original_length(fields))
            return Rotary(channels, theta, replace(scaling, magnitude=_magnitude(settings)))
    return Rotary(channels, theta)


def section(fields: Fields) -> Fields:
    """Returns the scaling's settings. As in transformers, an added `rope_scaling` wins."""
    settings = fields.section("rope_scaling")
    return settings if settings.values else fields.section("rope_parameters")


def yarn(settings: Fields) -> Yarn | None:
    """Parses settings that may name no scaling but YaRN, and leaves the magnitude at 1."""
    if _type(settings, ("default", "yarn")) != "yarn":
        return None
    return _yarn(settings, settings.integer("original_max_position_embeddings"))


def yarn_gain(settings: Fields, key: str | None = None, default: float = 0) -> float:
    """Returns 1 + 0.1 m ln(factor), where m is the value of `key`, or else `default`."""
    m = settings.number(key) if key and settings.values.get(key) else default
    return 1 + 0.1 * math.log(max(settings.number("factor", 1), 1)) * m


def stretched_length(rotary: Rotary, declared: int) -> int:
    """Returns how many positions a model has. As in vLLM, a scaling may add to those `declared`."""
    match rotary.scaling:
        case LinearScaling(factor):
            return max(declared, int(declared * factor))
        case Yarn(factor, original_length):
            return max(declared, int(original_length * factor))
    return declared


def _theta(fields: Fields) -> float:
    """Returns the base of the frequencies. Only a config in the hub's spelling may leave it out."""
    if "rope_theta" in (settings := section(fields)):
        return settings.number("rope_theta")
    if "rope_theta" in fields or not fields.values.get("rope_parameters"):
        return fields.number("rope_theta", 10000)
    # An override of `rope_parameters` replaces them all. A default would hide that it lost this.
    return fields.section("rope_parameters").number("rope_theta")


def _type(settings: Fields, types: tuple[str, ...]) -> str:
    key = "rope_type" if "rope_type" in settings else "type"
    return str(settings.choice(key, types, None if "factor" in settings else "default"))


def _original_length(fields: Fields) -> int:
    key, declared = "original_max_position_embeddings", fields.integer("max_position_embeddings")
    return fields.integer(key, section(fields).integer(key, declared))


def _yarn(settings: Fields, original_length: int) -> Yarn:
    settings.only("truncate", True)
    betas = settings.number("beta_fast", 32), settings.number("beta_slow", 1)
    return Yarn(settings.number("factor"), original_length, *betas)


def _magnitude(settings: Fields) -> float:
    magnitude = yarn_gain(settings, default=1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        magnitude = yarn_gain(settings, "mscale") / yarn_gain(settings, "mscale_all_dim")
    return settings.number("attention_factor", magnitude)


def _llama3(settings: Fields, original_length: int) -> Llama3Scaling:
    fast, slow = settings.number("high_freq_factor"), settings.number("low_freq_factor")
    if fast < slow:
        raise settings.error("high_freq_factor", f"at least low_freq_factor, {slow:g}")
    return Llama3Scaling(settings.number("factor"), original_length, fast, slow)
