"""A backward reaches a graph that an earlier backward has spent, or that a step has outdated.

The run records which gradients a step consumed, and that decides which patches are tried:

- State that each step renews is detached after the step.
- A value whose gradient no step consumes is detached where it enters the loss.
- For a consumed gradient that needs a freed graph, the losses are summed, or the graph is retained.
- For one that needs weights from before a step, the value is computed again, or the step is delayed.

Totals, averages and products are told by vector-Jacobian products, so their spelling does not matter. Two things are
looked for in the source, since no run can show them: a reset that never runs, and a store into an argument.
"""
