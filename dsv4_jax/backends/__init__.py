"""Adapts a model to each kind of device: its kernels, its weights' format and its scratch."""
