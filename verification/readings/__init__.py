"""Finds the references that a patch can be held against."""
