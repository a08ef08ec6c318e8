"""Finds a statement that a patch adds or moves, and that a path which the run never took would skip.

    loss.backward()
    if torch.isfinite(norm):
        optimizer.step()
        optimizer.zero_grad()  # added: after one bad batch, no gradient is finite again

The paths that the run took need no such check, for there the gradients were compared.
"""

import ast
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ...probe.protocol import Place
from ...source.diffs import Hunk, hunks
from ...source.text import SourceFile, Sources, changed_files, shown

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
JUMPS = (ast.Continue, ast.Break, ast.Return)
BACKWARDS = frozenset(("backward", "manual_backward"))
# A statement with one of these calls serves a step. Any other serves a backward.
FOR_A_STEP = frozenset(("clip_grad_norm_", "clip_grad_value_", "unscale_", "update", "step"))
GUARDED = FOR_A_STEP - {"update"}
# A condition that counts batches, as `(i + 1) % 4 == 0` does, leaves the gradients for a later step on purpose.
COUNTING = re.compile(r"%|accum|sync_grad|should_step", re.IGNORECASE)


@dataclass(frozen=True)
class Bypass:
    """A way past a statement."""

    node: ast.stmt  # an `if`, a `try` or a jump
    taken_at: ast.stmt | ast.expr  # what has run once it is taken

    @property
    def text(self) -> str:
        if isinstance(self.node, ast.If):
            is_else = self.taken_at is not self.node.body[0]
            return f"`{ast.unparse(self.node.test)}` is {'false' if is_else else 'true'}"
        if isinstance(self.node, ast.Try):
            return "an exception is caught"
        return f"`{ast.unparse(self.node)}` runs"


def skipped_statements(old: Sources, new: Sources, ran: Set[Place]) -> Iterator[str]:
    changes = list(hunks(old, new))
    for path in dict.fromkeys(hunk.path for hunk in changes):
        after = _flow(new[path])
        before = _flow(old.get(path) or SourceFile(path, ""))
        for hunk in changes:
            if hunk.path != path:
                continue
            for statement in after.statements_on(hunk.new):
                for bypass in _new_bypasses(statement, hunk, before, after):
                    if _place(bypass.taken_at, path) not in ran:
                        yield _skipped(statement, bypass, path)
                for guard in after.waits_ignored_by(statement):
                    if _place(_other_arm(guard, guard.body).taken_at, path) not in ran:
                        yield _too_often(statement, guard, path)


def escaped_conditions(old: Sources, new: Sources, ran_before: Set[Place]) -> Iterator[str]:
    """A clipping or a step that leaves an `if` would also run where that is false, which no run has shown."""
    for hunk in hunks(old, new):
        if hunk.path not in old or not hunk.old:
            continue
        before, after = _flow(old[hunk.path]), _flow(new[hunk.path])
        for statement in before.statements_on(hunk.old):
            moved = [each for each in after.statements if _is_same(each, statement)]
            if not _called(statement) & GUARDED or not moved:
                continue
            kept = {bypass.text for each in moved for bypass in after.conditions(each)}
            for bypass in before.conditions(statement):
                if bypass.text not in kept and _place(bypass.taken_at, hunk.path) not in ran_before:
                    yield f"`{ast.unparse(statement)}` would now also run if {bypass.text}, as it never was in this run"


def repeated_on_the_way_out(old: Sources, new: Sources, ran: Set[Place]) -> set[Place]:
    """The clearings that need not have run, since each only does on a path past the step what another does after it.

    if loss.isnan():
        optimizer.zero_grad()  # this one
        continue
    optimizer.step()
    optimizer.zero_grad()
    """
    places = set()
    for file in changed_files(old, new):
        flow = _flow(file)
        for statement in filter(_clears, flow.statements):
            if _place(statement, file.path) in ran:
                places.update(_place(twin, file.path) for twin in flow.twins_before_jumps(statement))
    return places


def _new_bypasses(statement: ast.stmt, hunk: Hunk, before: "Flow", after: "Flow") -> list[Bypass]:
    """Those that it had before it was edited or moved are the program's own. A moved clearing has no such excuse."""
    bypasses = after.bypasses(statement)
    if not bypasses:
        return []
    replaced = before.statements_on(hunk.old)
    if _clears(statement):
        earlier = [each for each in replaced if _is_same(each, statement)]
    else:
        earlier = replaced + [each for each in before.statements if _is_same(each, statement)]
    known = {bypass.text for each in earlier for bypass in before.bypasses(each)}
    return [bypass for bypass in bypasses if bypass.text not in known]


def _place(node: ast.stmt | ast.expr, path: Path) -> Place:
    return (str(path), node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)


def _skipped(statement: ast.stmt, bypass: Bypass, path: Path) -> str:
    what = f"`{ast.unparse(statement)}` at {shown(path)}:{statement.lineno}"
    return f"{what} is skipped if {bypass.text} at line {bypass.node.lineno}, which never happened in this run"


def _too_often(statement: ast.stmt, guard: ast.If, path: Path) -> str:
    what = f"`{ast.unparse(statement)}` at {shown(path)}:{statement.lineno}"
    return (
        f"{what} would clear what accumulates while `{ast.unparse(guard.test)}` is false, as it never was in this run"
    )


@lru_cache(maxsize=8)
def _flow(file: SourceFile) -> "Flow":
    return Flow(file.tree)


class Flow:
    """The ways through one file's functions."""

    def __init__(self, tree: ast.Module) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self.statements: list[ast.stmt] = []  # those without a block, from the top
        for node in ast.walk(tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.stmt) and not _blocks(node) and not isinstance(node, ast.Match):
                self.statements.append(node)
        self.statements.sort(key=_position)
        self.backward_names = self._with_callers(BACKWARDS)

    def _with_callers(self, names: Set[str]) -> Set[str]:
        """These names, and those of the file's functions that call them."""
        scopes = (self._scope(each) for each in self.statements if _called(each) & names)
        callers = {scope.name for scope in scopes if isinstance(scope, ast.FunctionDef)}
        return names if callers <= names else self._with_callers(names | callers)

    def statements_on(self, lines: range) -> list[ast.stmt]:
        return [each for each in self.statements if each.lineno in lines and not isinstance(each, JUMPS)]

    def bypasses(self, statement: ast.stmt) -> list[Bypass]:
        """The ways to run what it serves, and not the statement. Of several that it may serve, one is enough."""
        if _called(statement) & self.backward_names:
            return []
        served = self._served_by(statement)
        return min((self._bypasses(statement, each) for each in served), key=len, default=[])

    def conditions(self, statement: ast.stmt) -> list[Bypass]:
        guards = (outer for outer in self._around(statement) if isinstance(outer, ast.If))
        return [_other_arm(guard, self._block_in(guard, statement)) for guard in guards]

    def waits_ignored_by(self, statement: ast.stmt) -> list[ast.If]:
        """For a clearing: the conditions by which its step waits for more batches, and it does not."""
        if not _clears(statement):
            return []
        guards = []
        for step in self._own_steps(statement):
            for outer in self._around(step):
                if outer in self._around(statement):
                    break
                if isinstance(outer, ast.If) and self._counts(outer):
                    guards.append(outer)
        is_counted = any(map(self._counts, self._around(statement)))
        return [] if is_counted else guards

    def twins_before_jumps(self, clearing: ast.stmt) -> Iterator[ast.stmt]:
        """Its copies beside the jumps that would skip it."""
        for served in self._served_by(clearing):
            for jump in self._jumps(clearing, served):
                yield from (each for each in self._block_in(self.parents[jump], jump) if _is_same(each, clearing))

    def _served_by(self, statement: ast.stmt) -> list[ast.stmt]:
        backwards = self._beside(statement, self.backward_names)
        steps = self._beside(statement, {"step"})
        if _clears(statement):
            for step in self._own_steps(statement)[:1]:
                earlier = [each for each in backwards if _position(each) < _position(step)]
                # Where the backward is the caller's, it has run when the function begins.
                return earlier[-1:] or backwards or _blocks(self._scope(statement))[0][:1]
        if _called(statement) & FOR_A_STEP:
            return steps + backwards
        return backwards

    def _own_steps(self, clearing: ast.stmt) -> list[ast.stmt]:
        """The steps of the optimizer that it names, or else all beside it."""
        steps = self._beside(clearing, {"step"})
        owner = ast.unparse(clearing).partition(".zero_grad")[0]
        named = re.compile(rf"(?<![\w.]){re.escape(owner)}(?!\w)")
        return [step for step in steps if named.search(ast.unparse(step))] or steps

    def _beside(self, statement: ast.stmt, names: Set[str]) -> list[ast.stmt]:
        """The statements that call one of these, in the nearest loop around it that has any, or in its function."""
        scope = self._scope(statement)
        calling = [each for each in self.statements if each is not statement and _called(each) & names]
        calling = [each for each in calling if self._scope(each) is scope]
        loops = [outer for outer in self._around(statement) if isinstance(outer, LOOPS)]
        for loop in loops:
            if inside := [each for each in calling if loop in self._around(each)]:
                return inside
        # What stands outside the loop that trains is no part of a step.
        return [each for each in calling if not any(isinstance(outer, LOOPS) for outer in self._around(each))]

    def _bypasses(self, statement: ast.stmt, served: ast.stmt) -> list[Bypass]:
        found = [*self._guards(statement, served)]
        if _position(served) <= _position(statement):
            jumps = self._jumps(statement, served)
            found += [Bypass(jump, jump) for jump in jumps if not self._runs_on_the_way_out(statement, jump)]
            if _clears(statement):
                found += self._handlers(statement, served)
        return found

    def _guards(self, statement: ast.stmt, served: ast.stmt) -> Iterator[Bypass]:
        """A condition that holds no step is about something else, as `if h is not None` around `h = h.detach()` is."""
        for guard in self._around(statement):
            if guard in self._around(served):
                return
            if not isinstance(guard, ast.If) or self._counts(guard):
                continue
            arm = self._block_in(guard, statement)
            other = guard.orelse if arm is guard.body else guard.body
            is_training = _clears(statement) or any("step" in _called(each) for each in arm)
            if is_training and not _makes_up_for(other, statement):
                yield _other_arm(guard, arm)

    def _jumps(self, statement: ast.stmt, served: ast.stmt) -> Iterator[ast.stmt]:
        """After `break` and `return` the gradients are still there, but the loop's variables seldom matter."""
        kinds = JUMPS if _clears(statement) or _called(statement) & FOR_A_STEP else ast.Continue
        for jump in self.statements:
            if not isinstance(jump, kinds) or not _position(served) <= _position(jump) < _position(statement):
                continue
            if self._scope(jump) is not self._scope(statement) or self._exclude_each_other(served, jump):
                continue
            around = self._around(jump)
            loop = next((outer for outer in around if isinstance(outer, LOOPS)), None)
            if not isinstance(jump, ast.Return) and loop not in self._around(statement):
                continue
            if not self._counts(self.parents[jump]):
                yield jump

    def _runs_on_the_way_out(self, statement: ast.stmt, jump: ast.stmt) -> bool:
        for outer in self._around(jump):
            if isinstance(outer, ast.Try) and statement in outer.finalbody:
                return True
        return _makes_up_for(self._block_in(self.parents[jump], jump), statement)

    def _handlers(self, statement: ast.stmt, served: ast.stmt) -> Iterator[Bypass]:
        for outer in self._around(statement):
            if isinstance(outer, LOOPS):
                return
            if isinstance(outer, ast.Try) and outer in self._around(served) and statement not in outer.finalbody:
                for handler in outer.handlers:
                    if not _makes_up_for(handler.body, statement):
                        yield Bypass(outer, handler.body[0])

    def _exclude_each_other(self, first: ast.stmt, second: ast.stmt) -> bool:
        for outer in self._around(first):
            if outer in self._around(second):
                return isinstance(outer, ast.If) and self._block_in(outer, first) is not self._block_in(outer, second)
        return False

    def _counts(self, guard: ast.AST) -> bool:
        """Whether it is an `if` that counts batches, also through a variable such as `is_due = i % 4 == 3`."""
        if not isinstance(guard, ast.If):
            return False
        names = {node.id for node in ast.walk(guard.test) if isinstance(node, ast.Name)}
        tests: list[ast.expr] = [guard.test]
        for statement in self.statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Compare() | ast.BoolOp() as test) if (
                    name in names
                ):
                    tests.append(test)
        return any(COUNTING.search(ast.unparse(test)) for test in tests)

    def _around(self, node: ast.AST) -> list[ast.AST]:
        """The blocks around it in its function, innermost first."""
        found = []
        while not isinstance(node := self.parents[node], SCOPES):
            found.append(node)
        return found

    def _scope(self, statement: ast.stmt) -> ast.AST:
        return self.parents[[statement, *self._around(statement)][-1]]

    def _block_in(self, outer: ast.AST, statement: ast.stmt) -> list[ast.stmt]:
        holders = [statement, *self._around(statement)]
        return next(block for block in _blocks(outer) if any(each in holders for each in block))


def _blocks(node: ast.AST) -> list[list[ast.stmt]]:
    return [block for field in ("body", "orelse", "finalbody") if (block := getattr(node, field, None))]


def _other_arm(guard: ast.If, arm: list[ast.stmt]) -> Bypass:
    """A run notes the test of an `if` that has no `else` whenever it is false."""
    if arm is not guard.body:
        return Bypass(guard, guard.body[0])
    return Bypass(guard, guard.orelse[0] if guard.orelse else guard.test)


def _makes_up_for(block: list[ast.stmt], statement: ast.stmt) -> bool:
    """Whether a block does the same, or ends the program."""
    if block and (isinstance(block[-1], ast.Raise) or "exit" in _called(block[-1])):
        return True
    if _clears(statement):
        return any(map(_clears, block))
    return any(_is_same(each, statement) for each in block)


def _clears(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and "zero_grad" in _called(statement)


def _called(statement: ast.stmt) -> set[str]:
    """The last name of each function that it calls: "step" for `optimizers[0].step()`."""
    functions = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return {getattr(function, "attr", None) or getattr(function, "id", "") for function in functions}


def _is_same(first: ast.stmt, second: ast.stmt) -> bool:
    return ast.dump(first) == ast.dump(second)


def _position(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset
