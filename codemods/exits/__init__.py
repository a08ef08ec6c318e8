"""Codemods for values that leave the graph."""
