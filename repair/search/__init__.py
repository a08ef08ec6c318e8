"""Looks for a patch that the judge verifies."""
