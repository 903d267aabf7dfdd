"""Fuses attention with the RoPE of its queries and of its results."""
