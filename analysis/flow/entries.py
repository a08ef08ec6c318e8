"""Where runs start: in each script, and in each function with a backward that no script gets to."""

import ast
import re
from collections.abc import Callable, Iterator
from functools import partial

from ...source.text import SourceFile, Sources, shown
from ..syntax import parameters_of
from .calls import run_body
from .evidence import Sighting
from .interpreter import Interpreter
from .machine import Jump, PathEnds
from .names import module_scope
from .project import ModuleIndex
from .values import UNKNOWN, Environment, RunEnds, UserFunction

BACKWARD = ".backward("
ACTIONS = ast.For | ast.While | ast.With
# Decorators under which a function may run in another mode, or be meant to fail.
CHANGES_MEANING = re.compile(r"grad|inference|compile|jit|autocast|fail|raises", re.IGNORECASE)

# A gap in the model ends one run, not the user's check. It is logged as a crash.
TOLERATED: tuple[type[Exception], ...] = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)


def evidence_in(sources: Sources) -> Iterator[Sighting]:
    if not any("torch" in file.text for file in sources.values()):
        return
    project = ModuleIndex(sources)

    entered: set[ast.AST] = set()
    for file in sources.values():
        if _is_script(file, project):
            run = run_from(project, file, _start_script)
            entered |= run.entered
            yield from run.evidence

    for file in sources.values():
        for function in _training_functions(file):
            if function not in entered:
                run = run_from(project, file, partial(_start_function, node=function))
                yield from run.evidence


def run_from(
    project: ModuleIndex,
    file: SourceFile,
    start: Callable[[Interpreter], None],
) -> Interpreter:
    """However the run ends, what it has found until then stands."""
    run = Interpreter(project, file)
    run.heap.mode_escaped = project.switches_gradients_at_import(file)
    try:
        start(run)
    except (RunEnds, PathEnds, Jump, RecursionError):
        pass  # The ordinary ways for a run to end early.
    except TOLERATED:
        import logging  # Only here, as `check` must start quickly.

        logger = logging.getLogger("safegrad")
        logger.debug("the static analyser crashed in %s", shown(file.path), exc_info=True)
    return run


def _start_script(run: Interpreter) -> None:
    run.scope.names["__name__"] = "__main__"
    run.execute(run.scope.file.tree.body)


def _start_function(run: Interpreter, node: ast.FunctionDef) -> None:
    module = module_scope(run, run.scope.file)
    parameters = run.new_names(dict.fromkeys(parameters_of(node), UNKNOWN))
    scope = Environment(module.file, module, parameters)
    run_body(run, UserFunction(node, module, {}), scope, is_called=False)


def _is_script(file: SourceFile, project: ModuleIndex) -> bool:
    if "__main__" in file.text:
        return True
    if project.is_package(file.path.parent) and BACKWARD not in file.text:
        return False
    return any(map(_is_action, file.tree.body))


def _is_action(statement: ast.stmt) -> bool:
    return isinstance(statement, ACTIONS) or isinstance(getattr(statement, "value", None), ast.Call)


def _training_functions(file: SourceFile) -> Iterator[ast.FunctionDef]:
    if BACKWARD not in file.text:
        return
    statements = list(file.tree.body)
    for statement in file.tree.body:
        if isinstance(statement, ast.ClassDef):
            statements += statement.body
    for statement in statements:
        if isinstance(statement, ast.FunctionDef) and _plainly_trains(statement, file):
            yield statement


def _plainly_trains(function: ast.FunctionDef, file: SourceFile) -> bool:
    text = "".join(file.lines[function.lineno - 1 : function.end_lineno])
    if BACKWARD not in text:
        return False
    if "enable_grad" in text:
        return False  # A function that switches gradients on may be called with them off.
    first_line = min(node.lineno for node in (function, *function.decorator_list))
    decorators = "".join(file.lines[first_line - 1 : function.lineno - 1])
    return not CHANGES_MEANING.search(decorators)
