"""Estimates what a model needs of a mesh, for `dsv4 plan`. Nothing here allocates."""
