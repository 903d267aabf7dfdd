"""Turns logits into tokens and log-probabilities, with the same bits in any batch."""
