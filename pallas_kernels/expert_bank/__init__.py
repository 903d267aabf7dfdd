"""Routed experts that lie partly in host memory, behind a cache on the device."""
