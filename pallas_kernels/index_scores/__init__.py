"""Computes the indexer's score of every visible key."""
