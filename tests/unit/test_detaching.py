"""The code that detaches nested state."""

import torch

from safegrad.codemods.editing.detaching import detached


def test_state_is_detached_at_any_depth():
    state, layout = torch.ones(1, requires_grad=True) * 2, "tensor"
    for _ in range(5):
        state, layout = [state], ["list", [layout]]
    [[[[[tensor]]]]] = eval(detached("state", layout, "torch"), {"state": state})
    assert (tensor.item(), tensor.requires_grad) == (2, False)
