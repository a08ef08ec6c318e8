"""A backward reaches a graph that an earlier backward has spent, or that a step has outdated."""
