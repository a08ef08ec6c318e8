"""Codemods for graphs that are spent or outdated."""
