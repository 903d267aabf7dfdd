"""Finds where a weighted sort would be cut, for top-k and top-p sampling."""
