"""Merges softmaxes over disjoint sets of rows into one over all the rows and the sink."""
