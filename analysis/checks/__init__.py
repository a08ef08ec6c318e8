"""The faults that the interpreter does not stumble on by itself, with a module for each family.

A check reads a run's log where order matters, and asks the index of names about what the run does not know.

So the checks also cover code that no script reaches, such as a method of a `LightningModule`.

A finding holds on every path. These are only suspicions, SG901:

- a fault that begins outside a branch and ends inside it;
- a write to a tensor of which autocast, a compiler or a batched product may have saved a copy;
- SG701, where a conversion such as `.to(device)` may return the parameter itself;
- SG752 and SG753, where the optimizer is not known to be torch's, or the scaler may be switched off;
- SG822, where the closure reads the variable in a way that may change no gradient;
- SG842 and SG843, since those writes are harmless where nothing else holds the tensor.
"""
