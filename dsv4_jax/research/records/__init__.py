"""Reads all prompts and problems: files become records, and records become examples."""
