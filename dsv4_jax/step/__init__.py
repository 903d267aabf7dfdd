"""Defines what a device does in one step. All of this code is traced and compiled."""
