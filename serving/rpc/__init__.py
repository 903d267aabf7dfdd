"""Serves gRPC: vLLM's `VllmEngine` and our `dsv4.v1`, on one port."""
