"""Finds the programs to run, starts them, and examines them."""
