"""Provides the sources: models and servers that score token ids, given as objects or by name."""
