"""Adapts a model to each kind of device: its kernels, its weight layout and its scratch."""
