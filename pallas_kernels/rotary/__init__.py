"""Applies rotary position embedding (RoPE)."""
