"""The checks and figures of one Hopper card."""
