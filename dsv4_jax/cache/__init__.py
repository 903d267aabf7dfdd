"""Describes the KV cache: its pages, their hashes, and the pools that hold them."""
