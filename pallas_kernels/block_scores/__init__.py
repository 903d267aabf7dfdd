"""The best score in each block of neighbouring keys, by which blocks are picked."""
