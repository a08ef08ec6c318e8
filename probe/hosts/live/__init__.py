"""Watches real training: the real files, no change to what is trained, and little cost.

Watching may miss a fault, and may never cause one. `make harmless` tests these rules:

- The program's call is made once, and its result or exception is what the program gets: `shield`.
- Only the probe's own exceptions are dropped, and not those of a signal handler: `probe.interruptions`.
- A function of torch's stays the same object, under the same names: `detours`.
- A warning names the line that it would name anyway: `callers`.
- No tensor, module, optimizer or exception is kept alive, and no weak reference is noticed: `Recorder.hold` and
  `torch_api.references`.
- No method or property of the program's is called to look at an object: `probe.peeking`, `torch_api.modules_in` and
  `issubclass(type(value), ...)`.
- Dynamo sees no detour and no mode: `compiled`. An optimizer that Dynamo can put into one graph gets no hook, which
  would break that graph.
- Tracing ends within its budget: `schedule`.
"""
