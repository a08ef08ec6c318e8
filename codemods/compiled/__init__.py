"""Codemods for compiled code."""
