"""Decides whether two configurations train the same, and finds where they part."""
