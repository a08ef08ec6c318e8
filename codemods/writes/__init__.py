"""Codemods for writes in place."""
