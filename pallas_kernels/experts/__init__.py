"""Computes the routed experts of an MoE layer."""
