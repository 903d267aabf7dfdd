"""Defines the trainer, whose values are the engine's and whose gradients are the plain model's."""
