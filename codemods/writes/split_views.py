"""Replaces `split` and `chunk` by `tensor_split`, whose views can be written to, and still share memory."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, calls_in, keyword
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace

TITLE = "split with `tensor_split`, whose views can be written to"
SIZE_KEYWORDS = ("split_size", "split_size_or_sections", "chunks")


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, call in project.calls(finding.stack("made")[:1], "split", "chunk"):
        if called_name(call) not in ("split", "chunk"):
            continue
        operands = list(call.args)
        if isinstance(call.func, ast.Attribute) and not syntax.qualified(call.func).startswith("torch."):
            operands.insert(0, call.func.value)
        operands += [given.value for given in call.keywords if given.arg in SIZE_KEYWORDS]
        if len(operands) < 2 or any(isinstance(operand, ast.Starred) for operand in operands):
            continue

        tensor, size, *rest = operands
        given_dim = next(iter(rest), keyword(call, "dim"))
        dim = syntax.text(given_dim) if given_dim else "0"
        receiver = atom(syntax.text(tensor))
        # A call that is written out twice would run twice.
        is_repeatable = not calls_in(tensor)
        length = f"{receiver}.size({dim})" if is_repeatable else None
        for cuts in _cuts(syntax, call, size, length):
            split = f"{receiver}.tensor_split({cuts}, dim={dim})"
            yield Candidate(TITLE, (replace(syntax, call, split),), 25)


def _cuts(syntax: Syntax, call: ast.Call, size: ast.expr, length: str | None) -> Iterator[str]:
    """The arguments with which `tensor_split` may give the same parts, whatever the length."""
    if isinstance(size, ast.List | ast.Tuple):
        yield _running_sums(syntax, size.elts[:-1])
        return
    text = _summand(syntax, size)
    if called_name(call) == "chunk":
        # From three parts on, the two share out a remainder differently.
        if text == "2":
            yield text
        elif length:
            yield _multiples(f"({length} + {text} - 1) // {text}", length)
        return

    parts = _names_unpacked(syntax, call)
    if parts and isinstance(size, ast.Constant):
        yield _running_sums(syntax, [size] * (parts - 1))
    elif length:
        yield _multiples(text, length)
    if not isinstance(size, ast.Constant | ast.BinOp):  # It may be a list.
        yield f"[sum({text}[:end]) for end in range(1, len({text}))]"


def _multiples(step: str, length: str) -> str:
    return f"list(range(0, {length}, {step}))[1:]"


def _running_sums(syntax: Syntax, sizes: list[ast.expr]) -> str:
    sums = []
    for end in range(1, len(sizes) + 1):
        terms = sizes[:end]
        constants = [term.value for term in terms if isinstance(term, ast.Constant)]
        numbers = [value for value in constants if isinstance(value, int)]
        if len(numbers) == len(terms):
            sums.append(str(sum(numbers)))
        else:
            sums.append(" + ".join(_summand(syntax, term) for term in terms))
    return f"[{', '.join(sums)}]"


def _summand(syntax: Syntax, term: ast.expr) -> str:
    text = syntax.text(term)
    return text if isinstance(term, ast.Constant) else atom(text)


def _names_unpacked(syntax: Syntax, call: ast.Call) -> int | None:
    """How many parts an assignment takes from the call."""
    match syntax.parents[call]:
        case ast.Assign(targets=[ast.Tuple(elts=targets) | ast.List(elts=targets)]):
            if not any(isinstance(target, ast.Starred) for target in targets):
                return len(targets)
    return None
