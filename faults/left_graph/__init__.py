"""A value leaves the graph, into a Python number, numpy or a copy."""
