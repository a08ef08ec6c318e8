"""A page that loads nothing and runs no script, and the parts that every page has."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from ...repair.mapping.lines import SourceLine
from ..output.secrets import Secrets
from .markup import Content, Element, tag, written
from .plots import plot

HEAD = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root {
  color-scheme: light dark;
  --page: #fff; --panel: #f6f7f9; --rule: #dde1e6; --ink: #1c2128; --faint: #5d6671;
  --good: #17733a; --bad: #c0261d; --plot: #1f62b8;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #14171c; --panel: #1d2128; --rule: #333a44; --ink: #e3e7ec; --faint: #9aa4b0;
    --good: #5cc77f; --bad: #ff8178; --plot: #6cb0ff;
  }
}
body { max-width: 1000px; margin: 2rem auto; padding: 0 1rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; }
h1 { margin: 0; font-size: 1.6rem; }
h2 { margin: 2.2rem 0 .5rem; font-size: 1.15rem; }
p { margin: .35rem 0; }
a { color: var(--plot); }
code, pre, svg .name { font-family: ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace; font-size: 13px; }
p code, .terms td { overflow-wrap: anywhere; }
.faint, th { color: var(--faint); }
.good { --tone: var(--good); } .bad { --tone: var(--bad); } .plain { --tone: var(--faint); }
.status { display: inline-block; margin-right: .4rem; padding: 0 .55rem; border: 1px solid; border-radius: 1rem;
  color: var(--tone); font-size: 13px; font-weight: 600; white-space: nowrap; }
.cause, .note { margin: .7rem 0; padding: .5rem .9rem; border-left: 3px solid var(--tone); background: var(--panel); }
.cause:target { outline: 2px solid var(--tone); }
pre { margin: .2rem 0 .4rem; overflow-x: auto; color: var(--faint); }
pre span { display: block; width: max-content; min-width: 100%; }
pre .blamed { color: var(--ink); background: var(--page); font-weight: 600; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; }
th { font-size: 13px; font-weight: 500; text-align: left; white-space: nowrap; }
th, td { padding: .25rem .9rem .25rem 0; border-bottom: 1px solid var(--rule); vertical-align: top; }
.sizes :is(th, td):nth-child(n+3):nth-child(-n+6) { text-align: right; font-variant-numeric: tabular-nums; }
summary { margin-top: 2rem; cursor: pointer; font-weight: 600; }
svg { width: 100%; min-width: 640px; overflow: visible; fill: var(--plot); }
svg text { fill: var(--faint); font-size: 12px; }
svg .name { fill: var(--ink); font-size: 12px; }
svg .absent, svg .broken { fill: var(--bad); }
svg .zero { fill: none; stroke: var(--rule); }
svg .rule { stroke: var(--rule); }
svg .range { stroke: var(--plot); stroke-width: 3; stroke-opacity: .35; }
@media (max-width: 700px) {
  .sizes :is(th, td):nth-child(n+3):nth-child(-n+6) { display: none; }
  th, td { padding-right: .4rem; }
}
</style>
"""


def page_of(title: str, body: Content, secrets: Secrets) -> str:
    name, content = (written(element, secrets.hide) for element in (tag("title", title), tag("body", body)))
    return f"{HEAD}{name}\n</head>\n{content}\n</html>\n"


def plot_section(title: str, rows: Mapping[str, Mapping[int, float]], secrets: Secrets) -> Content:
    # A secret is masked before a name is shortened, which could leave a part of it.
    named = [(secrets.hide(name), series) for name, series in rows.items()]
    return tag("h2", title), tag("div", plot(title, named), class_="scroll")


def prose(text: str, secrets: Secrets) -> Iterator[Content]:
    """What stands between backticks is code."""
    for index, part in enumerate(secrets.hide(text).split("`")):
        yield tag("code", part) if index % 2 else part


def table(headings: Sequence[str], rows: Content, kind: str) -> Element:
    head = tag("tr", (tag("th", heading) for heading in headings))
    return tag("div", tag("table", head, rows, class_=kind), class_="scroll")


def source(line: SourceLine) -> Content:
    texts = textwrap.dedent("\n".join(text for _, text in line.context)).split("\n")
    shown = []
    for (row, _), text in zip(line.context, texts, strict=False):
        shown.append(tag("span", f"{row:4}  {text}", class_="blamed" if row == line.row else ""))
    return tag("p", tag("code", line.label), class_="faint"), tag("pre", shown)
