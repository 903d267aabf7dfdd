"""Describes rotary position embeddings (RoPE), and the ways to stretch one to a longer context."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LinearScaling:
    """Slows every pair of channels alike."""

    factor: float  # the frequencies are divided by it


@dataclass(frozen=True)
class Yarn:
    """Holds the settings of YaRN, which slows only the pairs that rotate slowly."""

    factor: float  # the lowest frequencies are divided by it
    original_length: int  # the context length before stretching
    beta_fast: float  # a pair that rotates more often than this in that length is left alone
    beta_slow: float  # one that rotates less often is fully stretched; those between are blended
    magnitude: float = 1.0  # multiplies the cosines and sines, and so the rotary channels


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows pairs as `Yarn` does, but blends by their rotations rather than by their index."""

    factor: float
    original_length: int
    fast: float  # a pair that rotates more often than this in that length is left alone
    slow: float  # one that rotates less often is fully stretched


@dataclass(frozen=True)
class Rotary:
    """Describes a layer's RoPE. The kind of attention says which channels are paired."""

    channels: int  # how many of a head's last channels are rotated
    theta: float  # the base of the frequencies
    scaling: LinearScaling | Yarn | Llama3Scaling | None = None
