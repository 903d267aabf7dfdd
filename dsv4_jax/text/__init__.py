"""Converts between text and token ids: tokenising, chat formats, grammars and streaming."""
