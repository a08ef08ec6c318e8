"""Checkpointed segments that change the gradients.

A recomputation that raises an error of the program's own is not recognised.
"""
