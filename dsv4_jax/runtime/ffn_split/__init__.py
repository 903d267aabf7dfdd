"""Implements the FFN split, which runs attention and the FFNs on separate devices."""
