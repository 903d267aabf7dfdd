"""Pools each group of tokens into one entry, weighted by a softmax."""
