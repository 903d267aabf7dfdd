"""Writes and reads converted folders, which hold parameters that are packed already."""
