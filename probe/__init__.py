"""Runs inside the user's process: standard library and torch only, Python 3.9+, torch 2.0+.

A plain run only records gradients, at the autograd engine and the optimizer. An observed run also turns compilation
off, keeps saved tensors' values in a hook, and follows operations in a `TorchFunctionMode`. These traps shape it:

- Any saved-tensor hook turns torch's version check off. So the deciding run has no hook, and neither has real training.
- `allow_mutation_on_saved_tensors` misses writes through offset views. So the snapshot goes by storage, and checks a
  fingerprint.
- BatchNorm changes statistics that it saved. So a changed saved tensor is a fault only if the gradients differ.
- torch hands a mode whatever goes by a function's name, which may be the program's patch around it.
  `torch_api.dispatcher` finds the function itself.
- A mode is off the stack while it runs, and is put back afterwards. So one that has to go is removed later, by
  Python's trace function.
- Dynamo traces hooks and modes, which can move graph breaks. So compiled runs are recorded below Dynamo.
- Reading a tensor waits for its device. So sketches and fingerprints stay there until `settle`.
- FSDP2 frees the storage of its gathered weights. So `has_values` guards each read.
- Launchers wrap exceptions, and pipes hide exit codes. So exceptions are caught inside each process.
"""
