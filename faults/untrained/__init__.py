"""Weights that do not learn, and terms of the loss that teach nothing.

These are decisions, and give no finding: a fixed filter that is made afresh at each step; a weight that is updated by
hand, or whose gradient is read while no trained weight's is; a second network in eval mode; an input by which
derivatives are taken; the dummy input of a checkpointed segment; and a `detach` inside a term.

Weights that an optimizer was not given are a question only if they lie between or after trained ones, and either the
optimizer has most of their model, or they are a bare `nn.Parameter` or a module of such. Otherwise they get a note.
"""
