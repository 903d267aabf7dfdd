"""Describes each parameter once, as a `ParamSpec`, with a module for each way of naming tensors.

Loading, sharding, converting and dummy weights all follow from these descriptions.
"""
