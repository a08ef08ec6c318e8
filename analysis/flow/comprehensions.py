"""Comprehensions and generator expressions."""

import ast
from collections.abc import Callable

from . import containers
from .expressions import condition
from .loops import for_each
from .machine import Machine
from .values import MISSING, Arguments, Environment, Value

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def evaluate(run: Machine, node: Comprehension) -> Value:
    """A generator is run to its end here, so the caller must be about to do just that."""
    result = run.new_table({}) if isinstance(node, ast.DictComp) else run.new_list(())

    def add() -> None:
        if isinstance(node, ast.DictComp):
            containers.set_item(run, result, run.evaluate(node.key), run.evaluate(node.value))
        else:
            containers.call_method(run, result, "append", Arguments((run.evaluate(node.elt),)))

    outer = run.scope
    variables = run.new_names()
    scope = Environment(outer.file, outer, variables, method=outer.method, is_comprehension=True)
    with run.inside(scope):
        _generate(run, node.generators, add)
    if isinstance(node, ast.SetComp):
        return run.unknown(result)
    return result


def _generate(run: Machine, clauses: list[ast.comprehension], add: Callable[[], None]) -> None:
    if not clauses:
        return add()
    clause = clauses[0]

    def body(member: Value) -> None:
        run.assign(clause.target, member)
        passes = _all_hold(run, clause.ifs)
        if passes is None:
            run.either(lambda: _generate(run, clauses[1:], add), lambda: None)
        elif passes:
            _generate(run, clauses[1:], add)
        if not run.scope.captured:
            # Merged with the next member, this one would be forgotten.
            run.assign(clause.target, MISSING)

    with run.deeper():
        return for_each(run, clause.iter, body)


def _all_hold(run: Machine, tests: list[ast.expr]) -> bool | None:
    result = True
    for test in tests:
        answer = condition(run, test)
        if answer is False:
            return False
        if answer is None:
            result = None
    return result
