"""Sends each device of a mesh its own list of rows, whose length only the devices know."""
