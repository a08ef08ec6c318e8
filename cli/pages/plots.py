"""Plots a size by layer and by step, as SVG. Each layer is a row: its range on the left, and its steps on the right."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...repair.mapping.layers import typical
from .markup import Element, tag

# In the plot's own units, which are pixels at full width.
WIDTH = 1000
NAMES_END = 270
RANGE = (285, 585)
GRID = (615, 995)
TOP = 44
ROW = 18
CHARACTER = 7.4
LONGEST_NAME = 36
MOST_COLUMNS = 40
MOST_TICKS = 6

Series = Mapping[int, float]  # by step


@dataclass(frozen=True)
class Scale:
    """From one power of ten to another."""

    low: int
    high: int

    def share(self, value: float) -> float:
        return (math.log10(value) - self.low) / (self.high - self.low)

    def x(self, value: float) -> float:
        return round(RANGE[0] + self.share(value) * (RANGE[1] - RANGE[0]), 1)


def number(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:.1e}" if value else "0"


def plot(title: str, rows: Sequence[tuple[str, Series]]) -> Element:
    values = [value for _, series in rows for value in _plottable(series)] or [1.0]
    low = math.floor(math.log10(min(values)))
    scale = Scale(low, max(math.ceil(math.log10(max(values))), low + 1))
    steps = sorted({step for _, series in rows for step in series})
    columns = _columns(steps)
    height = TOP + ROW * len(rows)

    parts = [*_decades(scale, height), *_step_labels(columns)]
    for index, (name, series) in enumerate(rows):
        y = TOP + index * ROW
        parts += [_name(name, y), *_range(series, scale, y), *_cells(series, scale, columns, y)]
    longest = min(max(len(name) for name, _ in rows), LONGEST_NAME)
    left = max(NAMES_END - math.ceil(longest * CHARACTER), 0)
    return tag("svg", parts, viewBox=f"{left} 0 {WIDTH - left} {height + 4}", role="img", aria_label=title)


def _plottable(series: Series) -> list[float]:
    return [value for value in series.values() if 0 < value < math.inf]


def _columns(steps: Sequence[int]) -> list[Sequence[int]]:
    size = math.ceil(len(steps) / MOST_COLUMNS)
    return [steps[start : start + size] for start in range(0, len(steps), size)]


def _decades(scale: Scale, height: int) -> Iterator[Element]:
    yield tag("text", "median and range", x=RANGE[0], y=12, class_="caption")
    for exponent in range(scale.low, scale.high + 1, math.ceil((scale.high - scale.low) / MOST_TICKS)):
        x = RANGE[0] + (exponent - scale.low) / (scale.high - scale.low) * (RANGE[1] - RANGE[0])
        yield tag("line", x1=round(x), x2=round(x), y1=TOP - 6, y2=height, class_="rule")
        yield tag("text", f"1e{exponent}" if exponent else "1", x=round(x), y=TOP - 11, text_anchor="middle")


def _step_labels(columns: Sequence[Sequence[int]]) -> Iterator[Element]:
    yield tag(
        "text", "by step: stronger is larger, hollow is zero, red is not finite", x=GRID[0], y=12, class_="caption"
    )
    width = (GRID[1] - GRID[0]) / len(columns)
    for index in range(0, len(columns), math.ceil(len(columns) / (2 * MOST_TICKS))):
        x = round(GRID[0] + (index + 0.5) * width)
        yield tag("text", str(columns[index][0]), x=x, y=TOP - 11, text_anchor="middle")


def _name(name: str, y: int) -> Element:
    short = name if len(name) <= LONGEST_NAME else f"…{name[1 - LONGEST_NAME :]}"
    return tag("text", short, tag("title", name), x=NAMES_END, y=y + ROW - 5, text_anchor="end", class_="name")


def _range(series: Series, scale: Scale, y: int) -> Iterator[Element]:
    values = _plottable(series)
    middle = y + ROW / 2
    if not values:
        yield tag("text", number(typical(series.values())), x=RANGE[0] + 6, y=y + ROW - 5, class_="absent")
        return
    yield tag("line", x1=scale.x(min(values)), x2=scale.x(max(values)), y1=middle, y2=middle, class_="range")
    yield tag("circle", tag("title", number(typical(values))), cx=scale.x(typical(values)), cy=middle, r=4)


def _cells(series: Series, scale: Scale, columns: Sequence[Sequence[int]], y: int) -> Iterator[Element]:
    width = (GRID[1] - GRID[0]) / len(columns)
    for index, steps in enumerate(columns):
        values = [series[step] for step in steps if step in series]
        if not values:
            continue
        value = typical(values)
        look: dict[str, object] = {"class_": "zero" if value == 0 else "broken"}
        if value > 0:
            look = {"fill_opacity": round(0.1 + 0.9 * scale.share(value), 2)}
        hint = tag("title", f"step {steps[0]}: {number(value)}")
        x = round(GRID[0] + index * width, 1)
        yield tag("rect", hint, x=x, y=y + 1, width=round(width - 1.5, 1), height=ROW - 2, **look)
