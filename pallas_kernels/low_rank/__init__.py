"""Adds the low-rank terms of LoRA adapters to a projection."""
