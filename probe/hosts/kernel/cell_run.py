"""Runs one version of a cell under the probe, in the user's namespace, in a fork of the kernel's copy."""

from __future__ import annotations

import ast
import asyncio
import inspect
import random
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint

from ... import places
from ...isolation.overlay import Transform, compiled_tree, show_source
from ...protocol import Plan
from ...session import Session
from ...torch_api.leftovers import cut_off, run_eagerly
from ..isolated_run import IsolatedRun
from ..server import Request
from . import definitions, sharing
from .holdings import Holdings, Kernel, call_where_built

IMPORTED = (
    (torch.utils.checkpoint, "checkpoint"),
    (torch.nn.utils, "clip_grad_norm_"),
    (torch.nn.utils, "clip_grad_value_"),
)


class RandomStreams:
    def __init__(self) -> None:
        self.python = random.getstate()
        self.torch = torch.get_rng_state()
        numpy = sys.modules.get("numpy.random")
        self.numpy = numpy.get_state(legacy=False) if numpy else None

    def restore(self) -> None:
        random.setstate(self.python)
        torch.set_rng_state(self.torch)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)


class CellRuns:
    def __init__(self, kernel: Kernel, streams: RandomStreams, files: list[sharing.OpenFile]) -> None:
        self.kernel = kernel
        self.streams = streams
        self.files = files
        self.holdings = Holdings(kernel)
        self.functions = definitions.live_functions(set(kernel.filenames.values()))

    def launch(self, plan: Plan, request: Request) -> None:
        places.floor = sys._getframe()
        sharing.reopen(self.files, plan)
        if plan["interventions"]:
            self._prepare_observation()
        run = IsolatedRun(plan)
        version = _Version(plan, request, run.overlay.transforms, self.kernel.flags)
        *earlier, last = version.cells
        for number in earlier:
            self._swap_code(version, number)

        self._start(run)
        self._adopt(run.session, version)
        for number in earlier:
            added = definitions.additions(self.kernel.filenames[number], version.statements(number))
            self._execute(version.compiled(added))
        self._execute(version.compiled(version.statements(last)))

    def _start(self, run: IsolatedRun) -> None:
        originals = [getattr(module, name) for module, name in IMPORTED]
        run.start()
        # An earlier cell may have imported by name what the probe has just replaced.
        replaced = {id(old): getattr(module, name) for old, (module, name) in zip(originals, IMPORTED)}
        for name, value in list(self.kernel.namespace.items()):
            if id(value) in replaced:
                self.kernel.namespace[name] = replaced[id(value)]
        # A run starts by seeding.
        self.streams.restore()

    def _adopt(self, session: Session, version: _Version) -> None:
        def adopt_if_reached(optimizer: Any) -> None:
            if any(optimizer is thing for thing in self.holdings.trained):
                session.adopt([optimizer])

        call_where_built(adopt_if_reached, self.kernel.namespace, version.earlier_statements())
        session.adopt(self.holdings.trained)
        session.recorder.state.schedulers.extend(self.holdings.schedulers)

    def _prepare_observation(self) -> None:
        """Detaches the tensors whose graphs an earlier cell has freed, since no run can bring those back.

        Plain runs keep them as they are, so a patch still has to work from the kernel's true state.
        """
        for tensors in self.holdings.spent.values():
            for tensor in tensors:
                cut_off(tensor)
        run_eagerly()

    def _swap_code(self, version: _Version, number: int) -> None:
        """Gives an earlier cell's functions this version's code, so that they run the patch and are traced."""
        filename = self.kernel.filenames[number]
        if filename in self.functions:
            definitions.swap_code(self.functions[filename], filename, version.compiled(version.statements(number)))

    def _execute(self, code: CodeType) -> None:
        result = eval(code, self.kernel.namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(result)


class _Version:
    """The cells, patched or not. They share one text, and each is compiled apart."""

    def __init__(self, plan: Plan, request: Request, transforms: list[Transform], flags: int) -> None:
        self.path: str = request["path"]
        self.cells = {number: range(start, stop) for number, start, stop in request["cells"]}
        self.transforms = transforms
        self.flags = flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        text = plan["overlay"][self.path]
        self.lines = text.split("\n")
        show_source(self.path, text)

    def statements(self, number: int) -> list[ast.stmt]:
        """A cell's statements. They are parsed afresh each time, since a transform changes them."""
        extent = self.cells[number]
        above = "\n" * (extent.start - 1)
        own = "\n".join(self.lines[extent.start - 1 : extent.stop - 1])
        return ast.parse(above + own, self.path).body

    def earlier_statements(self) -> Iterator[tuple[str, ast.stmt]]:
        """The statements of every cell but the last, the latest first."""
        for number in reversed(list(self.cells)[:-1]):
            yield from ((self.path, statement) for statement in reversed(self.statements(number)))

    def compiled(self, statements: list[ast.stmt]) -> CodeType:
        return compiled_tree(ast.Module(statements, []), self.path, self.transforms, self.flags)
