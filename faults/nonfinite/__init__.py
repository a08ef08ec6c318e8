"""Gradients that are NaN or infinite.

These do not count: steps that GradScaler or the program skips, a `-inf` that does no harm, and a NaN gradient that the
next operation stops.
"""
