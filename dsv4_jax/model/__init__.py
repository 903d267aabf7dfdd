"""Defines the model as pure functions of parameters, pools and token rows."""
