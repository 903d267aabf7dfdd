"""Turns the functions of `step` into the compiled programs of a mesh."""
