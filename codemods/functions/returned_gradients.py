"""Makes `backward` return one gradient for each input, in its shape."""

import ast
import math
from collections.abc import Iterator
from itertools import permutations, product

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, members, methods_of, names_read, parameters_of, walk_scope
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.statements import first_statement, insert_before

MOST_INPUTS = 6  # whose orders are tried
MOST_GUESSES = 6

Shape = list[int] | None


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if "shapes" not in finding.facts:
        return
    inputs, gradients = finding.facts["shapes"]
    for syntax, backward in project.find(finding.stack("defined")):
        returns = [node.value for node in walk_scope(backward) if isinstance(node, ast.Return) and node.value]
        returns = [value for value in returns if len(members(value)) == len(gradients)]
        if positions := finding.facts["positions"]:
            edits = [_placed(syntax, value, positions, ["{}"] * len(gradients), len(inputs)) for value in returns]
            yield Candidate("return None for the other inputs", tuple(edits), 10)
            continue
        yield from _with_unreturned(syntax, backward, returns, len(inputs) - len(gradients))
        for rank, (positions, forms) in enumerate(_guesses(inputs, gradients)[:MOST_GUESSES]):
            edits = [_placed(syntax, value, positions, forms, len(inputs)) for value in returns]
            edits += _saving_shapes(syntax, backward, positions, forms)
            yield Candidate("return each gradient in the place and the shape of its input", tuple(edits), 20 + rank)


def _with_unreturned(syntax: Syntax, backward: ast.AST, returns: list[ast.expr], missing: int) -> Iterator[Candidate]:
    """A variable that `backward` computes and never reads is likely the gradient that it forgot to return."""
    computed = [node.targets[0] for node in walk_scope(backward) if isinstance(node, ast.Assign)]
    read = names_read(backward)
    unread = dict.fromkeys(target.id for target in computed if isinstance(target, ast.Name) and target.id not in read)
    if not unread or len(unread) > missing:
        return
    added = [*unread, *["None"] * (missing - len(unread))]
    edits = [replace(syntax, value, ", ".join([*map(syntax.text, members(value)), *added])) for value in returns]
    yield Candidate("return the gradient that is computed", tuple(edits), 15)


def _placed(syntax: Syntax, value: ast.expr, positions: list[int], forms: list[str], count: int) -> Edit:
    context = parameters_of(syntax.scope(value))[0]
    texts = {}
    for item, position, form in zip(members(value), positions, forms, strict=True):
        text = syntax.text(item) if form == "{}" else atom(syntax.text(item))
        texts[position] = form.replace("SHAPE", f"{context}.shape_{position}").replace("{}", text)
    joined = ", ".join(texts.get(position, "None") for position in range(count))
    return replace(syntax, value, f"({joined})" if "\n" in joined else joined)


def _guesses(inputs: list[Shape], gradients: list[Shape]) -> list[tuple[list[int], list[str]]]:
    """For each gradient, its input and how it is to be changed. The fewest changes come first."""
    guesses = []
    places = range(max(len(inputs), len(gradients)))
    for positions in permutations(places, len(gradients)) if len(places) <= MOST_INPUTS else [tuple(places)]:
        shapes = [inputs[position] if position < len(inputs) else None for position in positions]
        ways = [list(_forms(gradient, shape)) for gradient, shape in zip(gradients, shapes, strict=False)]
        guesses += [(list(positions), list(forms)) for forms in product(*ways) if len(forms) == len(gradients)]
    return sorted(guesses, key=lambda guess: sum(form != "{}" for form in guess[1]))


def _forms(gradient: Shape, wanted: Shape) -> Iterator[str]:
    if gradient is None or gradient == wanted:
        yield "{}"
        return
    if wanted is None:
        yield "None"
        return
    if len(gradient) > 1 and [*gradient[:-2], gradient[-1], gradient[-2]] == wanted:
        yield "{}.mT"
    if math.prod(gradient) == math.prod(wanted):
        yield "{}.reshape(SHAPE)"
    for dimension in range(len(gradient)):
        if gradient[:dimension] + gradient[dimension + 1 :] == wanted:
            yield f"{{}}.sum({dimension})"
    if len(gradient) > 2 and [gradient[1]] == wanted:
        yield f"{{}}.sum({(0, *range(2, len(gradient)))})"
    # The forward pass has summed over a dimension.
    for dimension in range(len(wanted)):
        if wanted[:dimension] + wanted[dimension + 1 :] == gradient:
            yield f"{{}}.unsqueeze({dimension}).expand(SHAPE)"
    if len(gradient) in (0, len(wanted)) and all(
        size in (1, whole) for size, whole in zip(gradient, wanted, strict=False)
    ):
        yield "{}.expand(SHAPE)"


def _saving_shapes(syntax: Syntax, backward: ast.AST, positions: list[int], forms: list[str]) -> Iterator[Edit]:
    """Makes `forward` keep the shape of each input whose gradient is to be reshaped."""
    forward = methods_of(syntax.parents[backward]).get("forward")
    if forward is None:
        return
    context, *names = parameters_of(forward)
    needed = [position for position, form in zip(positions, forms, strict=True) if "SHAPE" in form]
    lines = [f"{context}.shape_{position} = {names[position]}.shape" for position in needed if position < len(names)]
    if lines:
        yield insert_before(syntax, first_statement(forward), "\n".join(lines))
