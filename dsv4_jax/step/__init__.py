"""Defines what a device does in one step. JAX traces and compiles all of this code."""
