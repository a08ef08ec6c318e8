"""Nothing waits for the device while a CUDA graph is captured, and each replay of a step counts as one."""

import contextlib

import pytest
import torch
from probing import on_a_fresh_stack, plan

from safegrad.probe.session import Session


class Imitation:
    """Takes CPU tensors to be on a device, and refuses to read them during a capture."""

    def __init__(self, monkeypatch):
        self.is_capturing = False
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: self.is_capturing)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing)
        monkeypatch.setattr(torch, "equal", self._refusing(torch.equal))
        for name in ("item", "tolist", "__bool__", "__float__"):
            monkeypatch.setattr(torch.Tensor, name, self._refusing(getattr(torch.Tensor, name)))
        methods = {"capture_end": lambda graph: None, "replay": lambda graph: graph.kernels()}
        monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), methods))

    def _refusing(self, function):
        def refusing(*args):
            assert not self.is_capturing, "operation not permitted when stream is capturing"
            return function(*args)

        return refusing

    @contextlib.contextmanager
    def graph(self, graph):
        self.is_capturing = True
        yield
        graph.capture_end()
        self.is_capturing = False


@pytest.mark.parametrize("interventions", [(), ("snapshot", "sample-aliases")], ids=["plain", "observed"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@on_a_fresh_stack
def test_a_captured_step_is_recorded_at_each_replay(device, interventions, monkeypatch):
    capture = torch.cuda.graph if device == "cuda" else Imitation(monkeypatch).graph
    session = Session(plan(*interventions), lambda: None)
    session.start()
    try:
        weight = torch.zeros(4, device=device, requires_grad=True)
        x, factor = torch.ones(4, device=device), torch.ones((), device=device)
        optimizer = torch.optim.SGD([weight], lr=0.5)

        def step():
            optimizer.zero_grad()
            ((weight * x).sum() * factor).backward()
            optimizer.step()

        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            step()
        graph = torch.cuda.CUDAGraph()
        with capture(graph):
            step()
        if device == "cpu":
            graph.kernels = lambda: weight.data.sub_(weight.grad.copy_(x), alpha=0.5)
        for size in (2, 3):
            x.fill_(size)
            graph.replay()
    finally:
        record = session.stop()
    assert [step["parameters"][0]["grad"][0] for step in record["steps"]] == pytest.approx([2, 4, 6])
    assert (record["iterations"], record["faults"]) == (3, [])
