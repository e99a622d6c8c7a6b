"""Reductions over all pairs of rows, in memory that is linear in the rows.

`contrastive` and `dependence` hold the mathematics of one tile. `xla`, `gpu` and `tpu` move
tiles through it, `backends` picks one of them, and `ring` passes blocks between devices.
"""
