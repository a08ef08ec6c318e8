"""What torch's functions and methods do, by name. Plain data, for the probe and for all that reads source."""

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
_AUGMENTED = (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift")
_WRITING_OPERATORS = frozenset(("__setitem__", "__set__", *(f"__i{name}__" for name in _AUGMENTED)))

# These give a tensor's values to Python or NumPy, where there is no graph.
TO_PYTHON = ("item", "tolist", "numpy", "__array__", "__float__")
# These make a new tensor from the values alone.
REWRAPPING = ("tensor", "as_tensor", "new_tensor")
# No gradient passes through any of these.
CUTS = (*TO_PYTHON, *REWRAPPING, "data", "detach")
# The ways in which a program gets to print or log a tensor.
READOUTS = (*TO_PYTHON, "__int__", "__format__", "__repr__")

# Context managers and decorators that can switch gradients off.
GRAD_SWITCHES = frozenset(("no_grad", "inference_mode", "set_grad_enabled"))
CLIPPERS = ("clip_grad_norm_", "clip_grad_value_")
# The calls of a training loop that make, change or consume gradients.
GRADIENT_CALLS = frozenset(("backward", "unscale_", *CLIPPERS, "step"))

# These end in an underscore, and change no value that a graph can have saved.
_KEEPING_VALUES = ("requires_grad_", "detach_", "share_memory_", "unscale_", *CLIPPERS)


def is_in_place(name: str) -> bool:
    """Whether the operation changes its first argument, as `add_`, `__iadd__` and `requires_grad_` do."""
    return name in _WRITING_OPERATORS if name.startswith("__") else name.endswith("_")


def writes_values(name: str) -> bool:
    """Whether it changes the values: true of `add_`, and not of `requires_grad_`."""
    return is_in_place(name) and name not in _KEEPING_VALUES
