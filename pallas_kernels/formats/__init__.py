"""Defines low-precision numbers, and the memory layouts of weights and cache rows."""
