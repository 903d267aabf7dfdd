"""Finds the best score in each block of neighbouring keys, by which candidates are chosen."""
