"""The map for a terminal."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from ...repair.mapping.folding import Row, joined, listed
from ...repair.mapping.layers import Layer, typical
from ...repair.mapping.report import MapReport
from ...repair.mapping.statuses import STATUSES, State, Weight
from ...verification.verdicts import plural
from ..output.terminal import ASIDE, BAD, Line
from ..pages.plots import number

HEADING = "bold"
MOST_MODULES = 4  # that are named for one term
LONGEST_REACH = 60  # on one line
MOST_LAYERS = 12  # before those of each stack share a row
BARS = "▁▂▃▄▅▆▇█"
MOST_BARS = 32

Cells = tuple[Sequence[str], str | None]  # a row of a table, and its style


def map_lines(report: MapReport) -> Iterator[Line]:
    yield from _table([(("module", "status", "weights", "line"), HEADING), *_tree(report.tree, "")])
    if causes := report.by_state():
        yield Line("")
        for state, names in causes.items():
            yield from _cause(report, state, names)
    if report.terms:
        yield Line("")
        yield from _table([(("term of the loss", "line", "reaches"), HEADING), *_terms(report)])
    if report.layers:
        yield Line("")
        yield from _table([(("layer", "gradient", "update / weight", ""), HEADING), *_sizes(report.layers)])
    yield Line("")
    yield Line(summary(report))


def failure_lines(report: MapReport, failing: Sequence[Weight]) -> Iterator[Line]:
    yield Line(f"{plural(len(failing), 'trainable weight')} did not learn in {plural(report.steps, 'step')}")
    for state, names in report.by_state(failing).items():
        yield from _cause(report, state, names)


def summary(report: MapReport) -> str:
    counts = Counter(weight.status for weight in report.weights)
    listing = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])
    return f"{plural(len(report.weights), 'weight')} in {plural(report.steps, 'step')}: {listing}"


def _table(rows: Sequence[Cells]) -> Iterator[Line]:
    widths = [max(map(len, column)) for column in zip(*(cells for cells, _ in rows), strict=True)]
    for cells, style in rows:
        yield Line("  ".join(map(str.ljust, cells, widths)).rstrip(), style)


def _style(state: State) -> str | None:
    if state.status == "learning":
        return "green"
    return ASIDE if state.is_fine else BAD


def _tree(rows: Sequence[Row[State]], indent: str) -> Iterator[Cells]:
    for row in rows:
        state = row.value
        if state is None:
            yield (indent + row.label, "", "", ""), None
            yield from _tree(row.children, indent + "  ")
        else:
            place = state.line.label if state.line else ""
            yield (indent + row.label, state.status, str(len(row.names)).rjust(len("weights")), place), _style(state)


def _cause(report: MapReport, state: State, names: Sequence[str]) -> Iterator[Line]:
    yield Line(f"{state.status}: {report.modules(names)}: {state.reason}", _style(state))
    for line in filter(None, (state.line, state.inside)):
        yield Line(f"   {line.label}  {line.text}")


def _terms(report: MapReport) -> Iterator[Cells]:
    for term in report.terms:
        first, *others = _wrapped(report.reached_by(term) or ["nothing"])
        yield (term.name, term.line.label if term.line else "", first), None if term.weights else BAD
        yield from ((("", "", other), None) for other in others)


def _wrapped(modules: Sequence[str]) -> Sequence[str]:
    if len(listing := ", ".join(modules)) <= LONGEST_REACH:
        return [listing]
    if len(modules) <= MOST_MODULES + 1:
        return modules
    return [*modules[:MOST_MODULES], f"and {len(modules) - MOST_MODULES} more"]


def _sizes(layers: Sequence[Layer]) -> Iterator[Cells]:
    for stack, members in groupby(layers, key=lambda layer: layer.stack):
        members = list(members)
        gradients = [typical(layer.gradients.values()) for layer in members]
        updates = [typical(layer.updates.values()) for layer in members]
        if stack and len(members) > 1 and len(layers) > MOST_LAYERS:
            name = joined(stack, listed([layer.name.rpartition(".")[2] for layer in members]))
            yield (name, _extent(gradients), _extent(updates), _bars(gradients)), None
            continue
        for layer, gradient, update in zip(members, gradients, updates, strict=True):
            yield (layer.name, number(gradient), number(update), ""), None


def _extent(values: Sequence[float]) -> str:
    if not all(map(math.isfinite, values)):
        return number(math.nan)
    return " to ".join(dict.fromkeys((number(min(values)), number(max(values)))))


def _bars(values: Sequence[float]) -> str:
    """The gradient from the first layer to the last, on a log scale of at least one decade."""
    values = values[:: math.ceil(len(values) / MOST_BARS)]
    logs = {value: math.log10(value) for value in values if 0 < value < math.inf}
    if not logs:
        return ""
    high = max(logs.values())
    span = max(high - min(logs.values()), 1.0)
    heights = {value: round((1 - (high - log) / span) * (len(BARS) - 1)) for value, log in logs.items()}
    return "".join(BARS[heights[value]] if value in heights else " " for value in values)
