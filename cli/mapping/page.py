"""The map as one page."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from ...repair.mapping.folding import Row
from ...repair.mapping.layers import summed, typical
from ...repair.mapping.report import MapReport
from ...repair.mapping.statuses import STATUSES, State, Weight
from ...verification.verdicts import plural
from ..output.secrets import Secrets
from ..pages.frame import page_of, plot_section, prose, source, table
from ..pages.markup import Content, Element, tag
from ..pages.plots import number

SIZES = ("module", "status", "weights", "values", "gradient", "update / weight", "line")
INDENT_REM = 1.2


def as_html(report: MapReport, secrets: Secrets) -> str:
    return page_of("safegrad map", _Page(report, secrets).sections(), secrets)


class _Page:
    def __init__(self, report: MapReport, secrets: Secrets) -> None:
        self.report = report
        self.secrets = secrets
        self.weights = {weight.name: weight for weight in report.weights}
        self.causes = report.by_state()
        self.anchors = {state: f"cause-{index}" for index, state in enumerate(self.causes, 1)}

    def sections(self) -> Iterator[Content]:
        report = self.report
        yield self._header()
        yield tag("h2", "Modules"), table(SIZES, self._rows(report.tree, 0), "sizes")
        if self.causes:
            yield tag("h2", "Why they do not learn"), map(self._cause, self.causes)
        if report.terms:
            yield tag("h2", "What each term of the loss reaches")
            yield table(("term", "line", "reaches"), self._terms(), "terms")
        if report.layers:
            gradients = {layer.name: layer.gradients for layer in report.layers}
            updates = {layer.name: layer.updates for layer in report.layers}
            yield plot_section("Norm of the gradient", gradients, self.secrets)
            yield plot_section("Update, relative to the weights", updates, self.secrets)
        every = (self._row(weight.name, weight.state, [weight], 0) for weight in report.weights)
        yield tag("details", tag("summary", "Every weight"), table(SIZES, every, "sizes"))

    def _header(self) -> Iterator[Element]:
        report = self.report
        failing = sum(not weight.state.is_fine for weight in report.weights)
        trainable = sum(weight.status != "frozen" for weight in report.weights)
        verb = "does" if failing == 1 else "do"
        title = f"{failing} of {plural(trainable, 'trainable weight')} {verb} not learn"
        yield tag("h1", title if failing else "Which weights learn")
        command = tag("code", shlex.join(report.command))
        yield tag("p", f"safegrad map, over {plural(report.steps, 'step')}  ", command, class_="faint")

        counts = Counter(weight.status for weight in report.weights)
        worst = {weight.status: weight.state for weight in sorted(report.weights, key=lambda w: not w.state.is_fine)}
        yield tag("p", (_badge(worst[status], f"{counts[status]} {status}") for status in STATUSES if counts[status]))
        for note in report.notes:
            yield tag("p", prose(note, self.secrets), class_="note bad")

    def _rows(self, rows: Sequence[Row[State]], depth: int) -> Iterator[Element]:
        for row in rows:
            yield self._row(row.label, row.value, [self.weights[name] for name in row.names], depth)
            yield from self._rows(row.children, depth + 1)

    def _row(self, label: str, state: State | None, weights: Sequence[Weight], depth: int) -> Element:
        name = tag("td", tag("code", label), style=f"padding-left: {depth * INDENT_REM:.1f}rem")
        if state is None:
            return tag("tr", name, tag("td", colspan=len(SIZES) - 1))
        layer = summed(label, weights)
        sizes = [number(typical(each.values())) if each else "" for each in (layer.gradients, layer.updates)]
        link = tag("a", state.line.label, href=f"#{self.anchors[state]}") if state.line else ""
        cells = (_badge(state, state.status), str(len(weights)), f"{sum(w.values for w in weights):,}", *sizes, link)
        return tag("tr", name, (tag("td", cell) for cell in cells))

    def _cause(self, state: State) -> Element:
        names = self.causes[state]
        return tag(
            "div",
            tag("p", _badge(state, state.status), tag("code", self.report.modules(names))),
            tag("p", prose(state.reason[:1].upper() + state.reason[1:] + ".", self.secrets)),
            map(source, filter(None, (state.line, state.inside))),
            class_=f"cause {_tone(state)}",
            id=self.anchors[state],
        )

    def _terms(self) -> Iterator[Element]:
        for term in self.report.terms:
            reach = [tag("div", tag("code", module)) for module in self.report.reached_by(term)] or "nothing"
            cells = (tag("code", term.name), term.line.label if term.line else "", reach)
            yield tag("tr", (tag("td", cell) for cell in cells))


def _tone(state: State) -> str:
    if state.status == "learning":
        return "good"
    return "plain" if state.is_fine else "bad"


def _badge(state: State, text: str) -> Element:
    return tag("span", text, class_=f"status {_tone(state)}")
