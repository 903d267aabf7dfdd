"""Attends to a sequence's whole context: grouped-query attention, and absorbed latent attention."""
