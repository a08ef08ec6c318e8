"""A training loop whose calls are missing or out of order.

Either the clearing or the step may be at fault, so each reading that the loop's calls allow is run.

These are decisions, and give no finding: accumulation; gradients that another optimizer consumes, as in a GAN;
gradients that are read or cleared by hand, or decayed after the step; a batch that is dropped now and then; a clipping
limit that is multiplied by `get_scale()`; and a limit of a million or more, which only measures the norm.
"""
