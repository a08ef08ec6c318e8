"""Seeded changes to a program's text: respellings that mean the same, and mutations that may not."""

import ast
import contextlib
import importlib
import io
import math
import signal
import textwrap
import warnings

import torch
from harness import PRELUDE, numbers, printed_by_ranks

FIRST_LINE = PRELUDE.count("\n") + 1
PRETRAINING = """\
with torch.random.fork_rng():
    unrelated = nn.Linear(2, 1)
    its_optimizer = sgd(unrelated)
    for its_batch in torch.randn(7, 4, 2):
        its_optimizer.zero_grad()
        unrelated(its_batch).abs().sum().backward()
        its_optimizer.step()
"""
HELPERS = """\
def squared(tensor):
    return tensor.square()


def averaged(tensor):
    return tensor.mean()


"""
PRODUCTS = """\
def mean_product(first, second):
    if not (torch.is_tensor(first) and torch.is_tensor(second) and first.dtype == second.dtype):
        return (first * second).mean()
    first, second = torch.broadcast_tensors(first, second)
    return torch.dot(first.flatten(), second.flatten()) / first.numel()


"""
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}
MOST_SECONDS = 5  # a mutant may loop for ever


def _methods(spellings):
    """Respells each call of these methods that has no argument."""

    class Respelling(ast.NodeTransformer):
        def visit_Call(self, node):
            self.generic_visit(node)
            if getattr(node.func, "attr", None) not in spellings or node.args or node.keywords:
                return node
            return ast.parse(spellings[node.func.attr].format(ast.unparse(node.func.value))).body[0].value

    return lambda body: ast.unparse(Respelling().visit(ast.parse(body))) + "\n"


def _transforming(change):
    """`change` edits a tree in place."""

    def respell(body):
        tree = ast.parse(body)
        change(tree)
        return ast.unparse(ast.fix_missing_locations(tree)) + "\n"

    return respell


def _replace_expressions(tree, replacement):
    """`replacement` gives the text for a node, or None."""

    class Replacing(ast.NodeTransformer):
        def visit(self, node):
            self.generic_visit(node)
            text = replacement(node)
            return node if text is None else ast.parse(text, mode="eval").body

    Replacing().visit(tree)


def _blocks(tree):
    return [(owner, owner.body) for owner in ast.walk(tree) if isinstance(getattr(owner, "body", None), list)]


@_transforming
def _annotations(tree):
    declared = {name for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    for owner, block in _blocks(tree):
        for index, statement in enumerate(block if not isinstance(owner, ast.ClassDef) else ()):
            match statement:
                case ast.Assign(targets=[ast.Name() | ast.Attribute() as target]):
                    if ast.unparse(target) not in declared:
                        is_simple = int(isinstance(target, ast.Name))
                        block[index] = ast.AnnAssign(target, ast.Name("object"), statement.value, is_simple)


@_transforming
def _early_exits(tree):
    """A last `if` becomes an early `return` or `continue`."""
    for owner, block in _blocks(tree):
        last = block[-1]
        if isinstance(owner, ast.FunctionDef | ast.For) and isinstance(last, ast.If) and not last.orelse:
            leaving = ast.Continue() if isinstance(owner, ast.For) else ast.Return()
            block[-1:] = [ast.If(ast.UnaryOp(ast.Not(), last.test), [leaving], []), *last.body]


@_transforming
def _moves_to_a_device(tree):
    def moved(node):
        is_new = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("torch.randn", "mlp", ".tanh"))
        return f"{ast.unparse(node)}.to('cpu')" if is_new else None

    _replace_expressions(tree, moved)


@_transforming
def _dot_products(tree):
    def as_dot(node):
        match node:
            case ast.Call(
                func=ast.Attribute(value=ast.BinOp(left, ast.Mult(), right), attr="mean"), args=[], keywords=[]
            ):
                return f"mean_product({ast.unparse(left)}, {ast.unparse(right)})"
        return None

    _replace_expressions(tree, as_dot)


@_transforming
def _containers(tree):
    """The variables of the top level move into a dict."""
    scopes = ast.FunctionDef | ast.Lambda | ast.ClassDef | ast.comprehension | ast.NamedExpr
    inner = [node for scope in ast.walk(tree) if isinstance(scope, scopes) for node in ast.walk(scope)]
    taken = {node.id for node in inner if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    taken |= {node.arg for node in inner if isinstance(node, ast.arg)}
    taken |= {name for node in inner if isinstance(node, ast.Global) for name in node.names}
    stored = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    kept = stored - taken
    _replace_expressions(tree, lambda node: f"kept[{node.id!r}]" if getattr(node, "id", None) in kept else None)
    tree.body.insert(0, ast.parse("kept = {}").body[0])


def _inside(header, indent, call):
    def respell(body):
        # A name that a function declares global has to stay one.
        return body if "global " in body else f"{header}\n{textwrap.indent(body, indent)}\n\n{call}\n"

    return respell


# They are applied in this order.
RESPELLINGS = {
    "other products": lambda body: PRODUCTS + _dot_products(body),
    "other methods": _methods({"square": "({}).pow(2)", "mean": "({}).flatten().mean(0)"}),
    "functions": _methods({name: f"torch.{name}({{}})" for name in ("square", "mean", "tanh", "exp", "sigmoid")}),
    "helpers": lambda body: HELPERS + _methods({"square": "squared({})", "mean": "averaged({})"})(body),
    "a device": _moves_to_a_device,
    "early exits": _early_exits,
    "containers": _containers,
    "annotations": _annotations,
    "a main function": _inside("def main():", "    ", "main()"),
    "a method": _inside("class Job:\n    def run(self):", "        ", "Job().run()"),
    "an earlier phase": lambda body: PRETRAINING + body,
}


def respelled(text, names):
    body = text.removeprefix(PRELUDE)
    for name, respell in RESPELLINGS.items():
        if name in names:
            body = respell(body)
    return PRELUDE + body


def mutants(text):
    """Each distinct program that is one slip away."""
    tree = ast.parse(text)
    nodes = [node for top in tree.body if top.lineno >= FIRST_LINE for node in ast.walk(top)]
    found = [_spliced(text, node, new) for node in nodes for new in _other_expressions(node)]
    for owner in (tree, *nodes):
        block = getattr(owner, "body", None)
        if isinstance(block, list):
            found += _other_blocks(text, [statement for statement in block if statement.lineno >= FIRST_LINE])
    return [mutant for mutant in dict.fromkeys(found) if mutant != text]


def _other_expressions(node):
    match node:
        case ast.Constant(value=float(value)):
            yield repr(value * 1.01)
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            yield f"({ast.unparse(ast.BinOp(left, OPERATORS[type(operator)](), right))})"
            yield f"({ast.unparse(left)})"
        case ast.AugAssign(target, operator, value):
            yield f"{ast.unparse(target)} = {ast.unparse(ast.BinOp(target, operator, value))}"
        case ast.Call(func=ast.Attribute(value=owner), args=[], keywords=[]):
            yield f"({ast.unparse(owner)})"
    if isinstance(node, ast.Name | ast.Call | ast.Subscript | ast.Attribute | ast.BinOp) and _is_read(node):
        yield from (f"({ast.unparse(node)}).{change}" for change in ("detach()", "clone()", "mul(1.01)"))


def _is_read(node):
    return isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


def _spliced(text, node, new):
    lines = text.splitlines(keepends=True)
    before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
    return before + new + after


def _other_blocks(text, block):
    """A statement is dropped, repeated, or swapped with the next."""
    lines = text.splitlines(keepends=True)
    for statement, following in zip(block, [*block[1:], None], strict=False):
        start, end = statement.lineno - 1, statement.end_lineno
        yield "".join(lines[:start] + lines[end:])
        yield "".join(lines[:end] + lines[start:])
        if following:
            last = following.end_lineno
            yield "".join(lines[:start] + lines[end:last] + lines[start:end] + lines[last:])


def outcome(text):
    """The numbers that a program prints without safegrad, or None if it fails."""
    if "multiprocessing" in text:
        return printed_by_ranks(text)
    # A first import is slow, and an alarm in the middle of it would leave torch half loaded.
    importlib.import_module("torch._dynamo")
    previous = signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(MOST_SECONDS)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            warnings.catch_warnings(action="ignore"),
            torch.enable_grad(),  # A program that leaves grad mode off must not do so for the next.
        ):
            exec(compile(text, "main.py", "exec"), {"__name__": "__main__"})
    except Exception:
        return None
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
    return numbers(output.getvalue())


def _give_up(*_):
    raise TimeoutError


def wrong_patches(right, generator):
    """In random order, the mutants that run, and that print as many numbers but not the same ones."""
    expected, shuffled = outcome(right), mutants(right)
    generator.shuffle(shuffled)
    for mutant in shuffled:
        found = outcome(mutant)
        if found and len(found) == len(expected) and not prints_the_same(found, expected):
            yield mutant


def prints_the_same(found, expected):
    """Whether two outcomes have the same numbers, in any order."""
    return bool(found) and len(found) == len(expected) and all(map(_is_close, sorted(found), sorted(expected)))


def _is_close(first, second):
    """A tensor is printed to four decimals."""
    return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-4)
