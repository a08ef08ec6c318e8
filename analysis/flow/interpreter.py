"""Hands each kind of syntax to the module that models it."""

import ast
from collections.abc import Callable
from typing import Any

from . import attributes, calls, containers, definitions, expressions, loops, names, optimizers, statements, tensors
from .graph import AbstractTensor, Moment
from .machine import Jump, Machine
from .python import iterable
from .values import MISSING, UNKNOWN, Arguments, External, Instance, Method, RunEnds, Table, Value

MOST_MENTIONS = 12
# Each of these uses up a generator before it returns.
CONSUMERS = {"sum", "list", "tuple", "any", "all", "min", "max", "sorted", "extend"}
CONSUMERS |= {"ModuleList", "ParameterList"}
# What these run can differ from pass to pass. The log says where each ends, whichever way it went.
BRANCHING = {ast.If, ast.For, ast.While, ast.Try, ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp}

EXPRESSIONS: dict[type, Callable[[Machine, Any], Value]] = {
    ast.Constant: expressions.constant,
    ast.Name: expressions.name,
    ast.Attribute: expressions.attribute,
    ast.Subscript: expressions.subscript,
    ast.Slice: expressions.slice_,
    ast.BinOp: expressions.binary,
    ast.UnaryOp: expressions.unary,
    ast.Compare: expressions.comparison,
    ast.BoolOp: expressions.boolean,
    ast.IfExp: expressions.choice,
    ast.Dict: expressions.dictionary,
    ast.JoinedStr: expressions.formatted,
    ast.NamedExpr: expressions.named,
    ast.Lambda: definitions.define_function,
    # Unless it is consumed at once, a generator may run at any later time.
    ast.GeneratorExp: lambda run, node: run.unknown(*run.heap.expose(node, run.scope)),
    **dict.fromkeys((ast.Tuple, ast.List, ast.Set), expressions.sequence),
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp), loops.comprehension),
}
STATEMENTS: dict[type, Callable[[Machine, Any], object]] = {
    ast.Expr: lambda run, node: run.evaluate(node.value),
    ast.Pass: lambda run, node: None,
    ast.AugAssign: statements.augmented_assignment,
    ast.If: statements.branch,
    ast.With: statements.with_block,
    ast.Try: statements.try_block,
    ast.Raise: statements.raise_,
    ast.Assert: statements.assertion,
    ast.For: loops.run_for,
    ast.While: loops.run_while,
    **dict.fromkeys((ast.Import, ast.ImportFrom), names.run_import),
    **dict.fromkeys((ast.Global, ast.Nonlocal), names.declare_outer),
}


class Interpreter(Machine):
    def evaluate(self, node: ast.expr) -> Value:
        self.descend()
        try:
            if isinstance(node, ast.Call):
                value = self._call(node)
            elif handler := EXPRESSIONS.get(type(node)):
                value = handler(self, node)
            else:
                raise RunEnds
        finally:
            self.depth -= 1
        if type(node) in BRANCHING:
            self.note("unseen", node)
        if isinstance(value, AbstractTensor):
            mention = Moment(self.scope.file, node, None, self.time)
            value.mentions = (*value.mentions, mention)[-MOST_MENTIONS:]
        return value

    def execute(self, block: list[ast.stmt]) -> None:
        self.descend()
        try:
            for statement in block:
                self.heap.spend()
                self.node = statement
                handler = STATEMENTS.get(type(statement), Interpreter._simple_statement)
                try:
                    handler(self, statement)
                finally:
                    if type(statement) in BRANCHING:
                        self.note("unseen", statement)
        finally:
            self.depth -= 1

    def assign(self, target: ast.expr, value: Value) -> None:
        self.descend()
        try:
            statements.assign(self, target, value)
        finally:
            self.depth -= 1

    def call(self, callee: Value, call: Arguments) -> Value:
        self.descend()
        try:
            return calls.call_value(self, callee, call)
        finally:
            self.depth -= 1

    def attribute(self, owner: Value, name: str) -> Value:
        return attributes.get(self, owner, name)

    def special(self, owner: Value, name: str, *args: Value) -> Value:
        if not isinstance(owner, Instance) or attributes.defined(owner.kind, name) is MISSING:
            return MISSING
        return self.call(self.attribute(owner, name), Arguments(args))

    def _simple_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=targets):
                value = self._consumed(statement.value, at_once=isinstance(targets[0], ast.Tuple))
                for target in targets:
                    self.assign(target, value)
            case ast.AnnAssign():
                if statement.value:
                    self.assign(statement.target, self.evaluate(statement.value))
            case ast.Delete():
                for target in statement.targets:
                    self.assign(target, MISSING)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                names.bind(self, statement.name, definitions.define_function(self, statement))
            case ast.ClassDef():
                names.bind(self, statement.name, definitions.define_class(self, statement))
            case ast.Return():
                value = self.evaluate(statement.value) if statement.value else None
                if self.caller is None:
                    self.results.append((statement, value))
                raise Jump("return", value)
            case ast.Break():
                raise Jump("break")
            case ast.Continue():
                raise Jump("continue")
            case _:
                raise RunEnds

    def _consumed(self, node: ast.expr, at_once: bool) -> Value:
        if at_once and isinstance(node, ast.GeneratorExp):
            return loops.comprehension(self, node)
        return self.evaluate(node)

    def _call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Attribute):
            owner = self.evaluate(node.func.value)
            self.node = node.func
            callee = self.attribute(owner, node.func.attr)
        else:
            owner, callee = UNKNOWN, self.evaluate(node.func)
        is_native = isinstance(callee, External | Method)
        consumes = is_native and callee.name.rpartition(".")[2] in CONSUMERS
        args, keywords = [], {}
        unplaced = []  # What `*` and `**` spread, where it is unknown which parameters get it.

        for argument in node.args:
            if not isinstance(argument, ast.Starred):
                args.append(self._consumed(argument, consumes))
                continue
            value = self._consumed(argument.value, at_once=True)
            members, partial = containers.known_members(self, iterable(value))
            if value is tensors.SIZES and is_native:
                args.append(UNKNOWN)  # As in `x.view(*y.shape)`: it is only sizes, however many.
                continue
            args += members
            if partial:
                unplaced.append(value)

        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg:
                keywords[keyword.arg] = value
            elif isinstance(value, Table) and not value.escaped:
                keywords |= {str(key): entry for key, entry in value.entries.items()}
            else:
                unplaced.append(value)

        self.node = node
        self.entered.add(node)
        call = Arguments((*args, *unplaced), keywords)
        optimizers.note_call(self, node, owner, callee, call)
        return self.unknown(callee, *call.values()) if unplaced else self.call(callee, call)
