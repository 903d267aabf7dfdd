"""Keeps some routed experts in host memory, behind a cache on the device."""
