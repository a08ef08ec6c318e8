"""Writes run configurations for editors."""
