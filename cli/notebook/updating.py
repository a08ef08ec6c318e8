"""Offers patched cells, and `%%safegrad_update`, which puts a patched definition to work on the objects that exist."""

import ast
from typing import Any

from ...source.errors import InputError
from ..output.terminal import UNSURE, Line
from . import host
from .history import CellHistory
from .printing import show

UPDATE = "safegrad_update"


class Offers:
    """A front end takes one new cell at a time, so each update offers the next."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.definitions: dict[int, str] = {}  # the patched earlier cells that are still to be offered
        self.training: str | None = None

    def offer(self, definitions: dict[int, str], training: str) -> None:
        self.definitions = definitions
        self.training = training
        show(["the kernel's state is as it was"])
        self._offer_next()

    def _offer_next(self) -> None:
        for number, source in self.definitions.items():
            self.shell.set_next_input(f"%%{UPDATE} {number}\n{source}")
            show([f"the next cell is cell {number}, patched: run it to update the objects that exist"])
            return
        if self.training is not None:
            self.shell.set_next_input(self.training)
            self.training = None
            show(["the next cell is the one to train with"])

    def update(self, line: str, source: str) -> None:
        history = CellHistory(self.shell)
        cell = history.cells().get(int(line)) if line.strip().isdecimal() else None
        if cell is None or cell.number >= history.running:
            raise InputError(f"%%{UPDATE} takes the execution count of an earlier cell")
        python = self.shell.transform_cell(source)
        try:
            tree = self.shell.compile.ast_parse(python)
            # Its name has to be its own, and ipykernel names code after its text.
            filename = self.shell.compile.cache(python, cell.number, raw_code=f"{cell.filename}\n{source}")
            version = self._compiled(tree.body, filename)
        except SyntaxError as error:
            raise InputError(f"cell {history.running}:{(error.lineno or 0) + 1}: syntax error: {error.msg}") from None

        definitions = host("definitions")
        exec(self._compiled(definitions.additions(cell.filename, tree.body), filename), self.shell.user_global_ns)
        functions = history.functions.get(cell.filename, [])
        left = definitions.swap_code(functions, cell.filename, version)
        show([f"the functions of cell {cell.number} now run this code; copy it there to keep it"])
        names = sorted({function.__qualname__ for function in left})
        show(Line(f"`{name}` has no sure counterpart here, and keeps its code", UNSURE) for name in names)

        if self.definitions.pop(cell.number, None) is not None:
            self._offer_next()

    def _compiled(self, statements: list[ast.stmt], filename: str) -> Any:
        flags = self.shell.compile.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return compile(ast.Module(statements, []), filename, "exec", flags, dont_inherit=True)
