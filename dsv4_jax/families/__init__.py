"""Holds all that is particular to a model family. `registry` lists the families."""
