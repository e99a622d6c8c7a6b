"""Flax Linen models, and the loading of pretrained weights."""
