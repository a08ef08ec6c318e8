"""The faults that the interpreter does not stumble on by itself, with a module for each family.

A check reads a run's log where order matters, and asks the index of names about what the run does not know.
"""
