"""The run folder: its settings, lock, metrics and checkpoints."""
