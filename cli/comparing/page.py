"""A comparison as one page."""

import shlex
from collections.abc import Iterator

from ...repair.comparing.report import ComparisonReport, Difference
from ...repair.comparing.wording import percent
from ..output.secrets import Secrets
from ..pages.frame import page_of, plot_section, prose, source, table
from ..pages.markup import Content, tag
from .text import remarks, rules, summary

TITLES = {"same": "They train the same", "different": "They train differently", "unknown": "safegrad cannot tell"}


def as_html(report: ComparisonReport, secrets: Secrets) -> str:
    return page_of("safegrad compare", _sections(report, secrets), secrets)


def _sections(report: ComparisonReport, secrets: Secrets) -> Iterator[Content]:
    yield tag("h1", TITLES[report.verdict])
    lacks = ("", f" without {report.without}" if report.without else "")
    for name, command, suffix in zip("AB", report.commands, lacks, strict=True):
        yield tag("p", f"{name}: ", tag("code", shlex.join(command)), suffix, class_="faint")
    tone = "good" if report.verdict == "same" else "bad"
    yield tag("p", prose(f"{report.message[:1].upper()}{report.message[1:]}.", secrets), class_=f"note {tone}")
    for note in report.notes:
        yield tag("p", prose(note, secrets), class_="note plain")
    if report.difference:
        yield from _difference(report.difference, secrets)
    if report.gradients:
        yield plot_section("Relative difference of the gradients", report.gradients, secrets)
        yield plot_section("Relative difference of the updates", report.updates, secrets)
    if report.difference and report.difference.size is not None:
        sizes = report.difference.weights.items()
        rows = (tag("tr", tag("td", tag("code", name)), tag("td", percent(size or 0))) for name, size in sizes)
        yield tag(
            "details", tag("summary", "Every weight that differs"), table(("weight", "difference"), rows, "terms")
        )


def _difference(difference: Difference, secrets: Secrets) -> Iterator[Content]:
    facts = [*summary(difference), *rules(difference)]
    if facts:
        rows = (tag("tr", tag("th", label), tag("td", prose(text, secrets))) for label, text in facts)
        yield tag("h2", f"Step {difference.step}"), tag("table", rows, class_="terms")
    for parting in difference.lines:
        yield tag("div", source(parting.line), tag("p", prose(remarks(parting), secrets)), class_="cause bad")
