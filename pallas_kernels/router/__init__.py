"""Chooses each token's top-k experts and their routing weights."""
