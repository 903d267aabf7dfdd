"""Turns float32 master weights into the engine's packed ones, and into a released checkpoint."""
