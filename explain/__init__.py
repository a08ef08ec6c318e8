"""Explains a fault without running anything again: from a log, or from what a live watch has seen."""
