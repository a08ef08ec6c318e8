"""The probe starts, calls each observer's hooks, and stops without a trace."""

import copy
import sys
from pathlib import Path
from typing import get_args

import pytest
import torch
from probing import on_a_fresh_stack, plan

from safegrad.probe.hosts.isolated_run import IsolatedRun
from safegrad.probe.observer import Observer
from safegrad.probe.patches import Patches
from safegrad.probe.session import FAMILY_OBSERVERS, Session
from safegrad.probe.vocabulary import Intervention

WATCHED = ("torch", "functorch", "numpy.random", *sys.stdlib_module_names)


def train(steps=2):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        net(torch.ones(2)).sum().backward()
        optimizer.step()


def overwrite():
    saved = torch.ones(2, requires_grad=True).exp()
    saved.mul_(2)
    saved.sum().backward()


def attributes():
    """Every function and class of torch and the standard library, with those that the classes hold."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(f"{package}." for package in WATCHED)) or name in WATCHED:
            for key, value in list(getattr(module, "__dict__", {}).items()):
                if callable(value):
                    found[name, key] = value
                if issubclass(type(value), type):
                    found.update({(value, inner): member for inner, member in vars(value).items() if is_code(member)})
    return found


def is_code(member):
    return callable(member) or type(member) in (classmethod, staticmethod) or "Engine" in type(member).__name__


def settings():
    """What torch and Python keep elsewhere than in attributes."""
    optimizers, modules = sys.modules["torch.optim.optimizer"], torch.nn.modules.module
    hooks = [optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]
    hooks += [modules._global_forward_pre_hooks, torch.serialization._package_registry, sys.meta_path, sys.path_hooks]
    return (
        [copy.copy(each) for each in hooks],
        torch._C._len_torch_function_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch.get_default_dtype(),
        torch.backends.cudnn.deterministic,
        torch._inductor.config.fallback_random,
        sys.dont_write_bytecode,
    )


def changed(before):
    now = attributes()
    return {key for key, value in before.items() if now.get(key) is not value}


@pytest.mark.filterwarnings("ignore:Using backward")
@on_a_fresh_stack
def test_torch_and_the_standard_library_are_as_before_once_the_probe_stops(tmp_path):
    import torch._inductor.config  # noqa: F401

    # torch wraps an optimizer's `step` when the first one is built.
    train()
    before, settings_before = attributes(), settings()
    folders = {"folder": str(tmp_path), "scratch": str(tmp_path / "scratch"), "writable": [str(tmp_path)]}
    folders["gradients"] = str(tmp_path / "gradients")
    interventions = [intervention for intervention in get_args(Intervention) if intervention != "live"]
    run = IsolatedRun(plan(*interventions, cuda_on_cpu=True, overlay={str(tmp_path / "added.py"): ""}, **folders))
    try:
        run.start()
        train()
        patched = changed(before)
    finally:
        record = run.session.stop()
    assert len(record["steps"]) == 2
    assert {("torch", "compile"), ("os", "stat"), (torch.autograd.Variable, "_execution_engine")} <= patched
    assert (changed(before), settings()) == (set(), settings_before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        overwrite()


@on_a_fresh_stack
def test_a_session_can_start_again_and_uses_the_real_files(tmp_path):
    for _ in range(2):
        session = Session(plan("snapshot"), at_horizon=pytest.fail)
        session.start()
        try:
            overwrite()
            torch.save(torch.ones(1), tmp_path / "weights.pt")
        finally:
            record = session.stop()
        assert [fault["kind"] for fault in record["faults"]] == ["overwritten"]
        Path(tmp_path / "weights.pt").unlink()


@on_a_fresh_stack
def test_the_host_decides_what_happens_at_the_horizon():
    reached = []
    session = Session(plan(steps=3), at_horizon=lambda: reached.append(session.record["iterations"]))
    session.start()
    try:
        train(steps=5)
    finally:
        record = session.stop()
    assert (reached, len(record["steps"])) == ([3, 4], 5)


@on_a_fresh_stack
def test_an_observer_needs_nothing_but_its_hooks():
    events = []

    class Listening(Observer):
        def on_operation(self, call):
            if call.is_tracked:
                events.append(call.operation.name)

        def on_zero_grad(self, parameters):
            events.append(f"zero_grad of {len(parameters)}")

        def before_backward(self, backward):
            events.append(f"backward to {len(backward.graph.leaves)}")

        def after_step(self, parameters):
            events.append("step")

        def finish(self):
            events.append("finish")

    session = Session(plan("snapshot"), pytest.fail, [*FAMILY_OBSERVERS, Listening])
    session.start()
    try:
        train(steps=1)
    finally:
        session.stop()
    assert events[-6:] == ["zero_grad of 2", "linear", "sum", "backward to 2", "step", "finish"]


@on_a_fresh_stack
def test_a_target_that_is_indexed_under_no_grad_counts_as_a_stop():
    session = Session(plan("snapshot", "count-stops"), pytest.fail)
    session.start()
    try:
        weight = torch.ones(2, requires_grad=True)
        with torch.no_grad():
            target = (2 * weight)[0]
        (weight - target).sum().backward()
    finally:
        record = session.stop()
    assert record["stops"] == 1


@on_a_fresh_stack
def test_a_tensor_does_not_inherit_the_name_of_a_dead_one():
    """Python gives it the same id."""
    name = Session(plan(), pytest.fail).recorder.name

    def names():
        first = torch.ones(1)
        earlier = name(first)
        del first
        second = torch.ones(1)
        return earlier, name(second)

    assert {names() for _ in range(20)} == {("first", "second")}


def test_undoing_keeps_an_inherited_method_inherited_and_a_classmethod_one():
    class Base:
        @classmethod
        def name(cls):
            return cls.__name__

    class Derived(Base):
        pass

    patches = Patches()
    patches.replace(Base, "name", None)
    patches.replace(Derived, "name", None)
    patches.replace(Base, "name", print)
    patches.undo()
    assert ("name" in vars(Derived), Derived.name()) == (False, "Derived")
