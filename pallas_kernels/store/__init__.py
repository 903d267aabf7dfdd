"""Turns vectors into packed cache rows."""
