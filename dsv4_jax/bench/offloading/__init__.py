"""Times the whole of V4-Flash with its experts in host memory."""
