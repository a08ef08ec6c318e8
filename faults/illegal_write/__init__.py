"""Autograd refuses a write: to a leaf, to certain views, or to an inference tensor."""
