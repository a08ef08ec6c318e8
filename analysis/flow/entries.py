"""Where runs start: in each script, in each function with a backward that no script gets to, and then in the rest."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from ...source.text import SourceFile, shown
from ..syntax import Function, Loop, beginning, lines_of, names_bound, parameters_of, syntax_of
from .calls import run_body
from .interpreter import Interpreter
from .machine import Jump, Landing, PathEnds
from .names import module_scope
from .project import ModuleIndex
from .values import UNKNOWN, Environment, RunEnds, UserFunction, Value

SMALL_BUDGET = 20_000  # For a run of one piece of a program.
BACKWARD = ".backward("
ACTIONS = ast.For | ast.While | ast.With
# Decorators under which a function may run in another mode, or be meant to fail.
CHANGES_MEANING = re.compile(r"grad|inference|compile|jit|autocast|fail|raises", re.IGNORECASE)

# A gap in the model ends one run, not the user's check. It is logged as a crash.
TOLERATED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def runs_in(project: ModuleIndex, wanted: Callable[[SourceFile], Iterable[ast.Call]]) -> Iterator[Interpreter]:
    """`wanted` gives the calls of a file that some run should get to."""
    files = project.sources.values()
    entered: set[ast.AST] = set()
    for file in files:
        if _is_script(file, project):
            run = run_from(project, file, _start_script)
            entered |= run.entered
            yield run

    entered_by_scripts = set(entered)
    for file in files:
        for function in _training_functions(file):
            if function not in entered_by_scripts:
                run = run_from(project, file, partial(start_function, node=function))
                entered |= run.entered
                yield run

    for file in files:
        for call in wanted(file):
            yield from _runs_toward(project, file, call, entered)


def _runs_toward(
    project: ModuleIndex, file: SourceFile, call: ast.Call, entered: set[ast.AST]
) -> Iterator[Interpreter]:
    """Runs ever smaller pieces around a call, until one gets to it: its function, each loop, and its block.

    Nothing is known of the state in which a piece starts, not even the mode, so such a run gives only its log.
    """
    syntax = syntax_of(file)
    scope = syntax.scope(call)
    pieces: list[list[ast.stmt]] = [scope.body] if isinstance(scope, Function) else []
    loops = [loop for loop in syntax.around(call) if isinstance(loop, Loop)]
    pieces.extend([loop] for loop in reversed(loops))
    pieces.append(syntax.block(syntax.statement(call)))
    for piece in pieces:
        if call in entered:
            return
        if piece[0] not in entered:
            run = run_from(project, file, partial(_start_piece, piece=piece))
            entered |= {piece[0], *run.entered}
            yield run


def run_from(project: ModuleIndex, file: SourceFile, start: Callable[[Interpreter], object]) -> Interpreter:
    """However the run ends, what it has found until then stands."""
    run = Interpreter(project, file)
    run.heap.mode_escaped = project.switches_gradients_at_import(file)
    with tolerating(file):
        start(run)
    return run


@contextmanager
def tolerating(file: SourceFile) -> Iterator[None]:
    """Whatever goes wrong in the analysis of one file, the user's check goes on."""
    try:
        yield
    except (RunEnds, PathEnds, Jump, RecursionError):
        pass  # The ordinary ways for a run to end early.
    except TOLERATED:
        import logging  # Only here, as `check` must start quickly.

        logger = logging.getLogger("safegrad")
        logger.debug("the static analyser crashed in %s", shown(file.path), exc_info=True)


def _start_script(run: Interpreter) -> None:
    run.scope.names["__name__"] = "__main__"
    run.execute(run.scope.file.tree.body)


def start_function(run: Interpreter, node: ast.FunctionDef, given: Mapping[str, Value] | None = None) -> Value:
    """Runs a function that has no caller. Its parameters are unknown, but for those that are given."""
    outer = _scope_around(run, node)
    parameters = dict.fromkeys(parameters_of(node), UNKNOWN) | dict(given or {})
    scope = Environment(outer.file, outer, run.new_names(parameters))
    return run_body(run, UserFunction(node, outer, {}), scope, is_called=False)


def _start_piece(run: Interpreter, piece: list[ast.stmt]) -> None:
    run.heap.budget = SMALL_BUDGET
    run.scope = _scope_around(run, piece[0])
    # Any kind of jump may leave it.
    run.targets += [Landing(kind, mark=0) for kind in ("return", "break", "continue")]
    with run.muting():
        run.execute(piece)


def _scope_around(run: Interpreter, statement: ast.stmt) -> Environment:
    """The module's scope, behind unknown values for the variables of the functions around the statement."""
    file = run.scope.file
    variables = []
    if statement not in _outermost(file):  # This spares most files their map of parents.
        for outer in syntax_of(file).ancestors(statement):
            if isinstance(outer, Function):
                variables += (*parameters_of(outer), *names_bound(outer))
    return Environment(file, module_scope(run, file), run.new_names(dict.fromkeys(variables, UNKNOWN)))


def _outermost(file: SourceFile) -> Iterator[ast.stmt]:
    """The statements at the top of a file, and those of its classes."""
    yield from file.tree.body
    for statement in file.tree.body:
        if isinstance(statement, ast.ClassDef):
            yield from statement.body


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
    for statement in _outermost(file):
        if isinstance(statement, ast.FunctionDef) and _plainly_trains(statement, file):
            yield statement


def _plainly_trains(function: ast.FunctionDef, file: SourceFile) -> bool:
    text = lines_of(function, file)
    if BACKWARD not in text:
        return False
    if "enable_grad" in text:
        return False  # A function that switches gradients on may be called with them off.
    decorators = "".join(file.lines[beginning(function).lineno - 1 : function.lineno - 1])
    return not CHANGES_MEANING.search(decorators)
