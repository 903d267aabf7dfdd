"""Reads, packs and places parameters on their devices, a piece at a time."""
