"""Drives the devices from the host: it loads and compiles a model, and launches its steps."""
