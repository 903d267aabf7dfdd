"""Adds the result of an Engram lookup to the residual streams."""
