"""Defines the engine's settings, and the table of layers that describes a model."""
