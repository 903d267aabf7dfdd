"""Defines the attention sublayer, over paged pools and over one whole sequence."""
