"""Compares what two runs print and the files that they save.

A line is a row of fields, which spaces, commas and brackets set apart. Fields are equal if their words are, and their
numbers agree to the digits that are shown. A field that another run of the same program changes does not count.
"""

import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from itertools import zip_longest
from pathlib import PurePath

from ...probe.protocol import Record
from ..running.runs import Run
from ..running.saved_files import SavedFile
from .pairs import FLOAT32, NOISE_MARGIN, SAME_VALUE, in_process

FIELD = re.compile(r"[^\s,()\[\]{}]+")
NUMBER = re.compile(r"(-?\d+(?:\.\d*)?(?:e[-+]?\d{1,3}(?!\d))?)")
# What a right patch changes in the text of a tensor or a module, as when it detaches one.
DECORATION = re.compile(
    r"grad_fn=<\w+>|(requires_grad|inplace)=(True|False)|device='[\w:]+'|dtype=[\w.]+"
    r"|Parameter containing:|\b(tensor|array|np\.float\d+)(?=\()"
)
# What is known to vary, which spares a second run: times of day, durations, temporary names and line numbers.
VARYING = re.compile(
    r"\d+:\d\d:\d\d([.,]\d+)?|\b\d+(\.\d+)? ?(s|ms|sec|seconds|it/s|s/it)\b(?![ :=]*\d)|\btmp[a-z0-9_]{8}\b"
    r"|(?<=\.py)(:|\", line )\d+|(?<=\w):[a-z_<][\w>]*:\d+(?= - )"
)
# A line that asks autograd about a tensor shows the very thing that a patch changes.
ASKS_AUTOGRAD = re.compile(r"\.(requires_grad|grad_fn|is_leaf|_version|data_ptr)\b")
# With fewer digits and fewer decimals than these, a number is hardly ever rounded the other way.
FEWEST_DIGITS = 3
FEWEST_DECIMALS = 4
MOST_FIELDS = 1000  # of a printed line, whose end a run may not have kept
LONGEST_QUOTE = 100  # characters


@dataclass(frozen=True)
class Line:
    text: str
    source: Hashable  # lines with one source vary in the same fields
    iteration: int = 0
    most_fields: int | None = None

    @cached_property
    def fields(self) -> list[str]:
        return FIELD.findall(VARYING.sub("*", DECORATION.sub(" ", self.text)))[: self.most_fields]

    @property
    def quoted(self) -> str:
        text = " ".join(self.text.split())
        return f"`{text}`" if len(text) <= LONGEST_QUOTE else f"`{text[:LONGEST_QUOTE]}...`"


@dataclass
class Variation:
    """What differs between runs of one program."""

    allowances: dict[tuple[Hashable, int], float] = field(default_factory=dict)  # by source and field
    sources: set[Hashable] = field(default_factory=set)  # those whose lines do not even line up
    names: set[str] | None = None  # the parts of the files' names that stay the same; None if all do

    def learn(self, first: Run, second: Run, is_rounding: bool = False) -> None:
        """What varies may differ by any amount, or with `is_rounding` by a multiple of what it does here."""
        shared = _parts_of_names(first) & _parts_of_names(second)
        if shared != _parts_of_names(first):
            self.names = shared if self.names is None else self.names & shared

        ones, others = _by_source(first, self), _by_source(second, self)
        for source in ones.keys() | others.keys():
            for one, other in zip_longest(ones.get(source, ()), others.get(source, ())):
                if one is None or other is None or len(one.fields) != len(other.fields):
                    self.sources.add(source)
                    break
                self._learn_fields(one, other, is_rounding)

    def _learn_fields(self, one: Line, other: Line, is_rounding: bool) -> None:
        for index, pair in enumerate(zip(one.fields, other.fields, strict=True)):
            if not is_rounding and _are_alike(*pair):
                continue
            allowance = NOISE_MARGIN * _distance(*pair) if is_rounding else math.inf
            key = (one.source, index)
            self.allowances[key] = max(self.allowances.get(key, 0.0), allowance)


@dataclass(frozen=True)
class Manner:
    """How two runs' output is compared."""

    # Whether their training agrees to the last bit. Otherwise the bytes of a file of an unknown format say nothing.
    is_exact: bool = True
    # Whether the patch gives a model more weights. It then reports and saves more, and describes itself otherwise.
    has_more_weights: bool = False


def first_difference(expected: Run, found: Run, variation: Variation, manner: Manner) -> str | None:
    differences = _printed_differences(expected, found, variation, manner)
    return next(differences, None) or next(_saved_differences(expected, found, variation, manner), None)


def shows(record: Record, iteration: int, size: float) -> bool:
    """Whether a process printed a number of this size in that iteration."""
    for line in record["printed"]:
        if line["iteration"] == iteration:
            numbers = (Decimal(number) for number in NUMBER.findall(line["text"]) if "." in number)
            for number in numbers:
                if abs(abs(float(number)) - size) <= _last_digit(number) / 2 + SAME_VALUE * size:
                    return True
    return False


def _printed_differences(expected: Run, found: Run, variation: Variation, manner: Manner) -> Iterator[str]:
    # A moved statement may print on the other side of the step at which the runs were stopped.
    limit = min((run.iterations for run in (expected, found) if run.is_cut_short), default=math.inf)
    printed = _printed(found)
    for process, lines in _printed(expected).items():
        if process not in printed:
            continue
        ones, others = _steady(lines, variation), _steady(printed[process], variation)
        if manner.has_more_weights:
            ones, others = _beginning_alike(ones, others)
        for one, other in _unequal(ones, others, variation):
            iteration = min(line.iteration for line in (one, other) if line)
            if iteration < (limit if one and other else limit - 1):
                yield _worded(f"it prints{in_process(process)}", one, other)


def _beginning_alike(expected: list[Line], found: list[Line]) -> tuple[list[Line], list[Line]]:
    """Without what is printed before training, and without the lines and the fields that more weights add."""
    expected = [line for line in expected if line.iteration]
    found = [line for line in found if line.iteration]
    kept = []
    for line in found:
        if len(kept) == len(expected):
            break
        counterpart = expected[len(kept)]
        if _occur_in_order(counterpart.fields, line.fields):
            kept.append(counterpart)
        elif not kept or line.source != kept[-1].source or line.source == counterpart.source:
            kept.append(line)
    return expected, kept


def _occur_in_order(expected: list[str], found: list[str]) -> bool:
    remaining = iter(found)  # each search goes on where the last one ended
    return all(any(_are_alike(one, other) for other in remaining) for one in expected)


def _saved_differences(expected: Run, found: Run, variation: Variation, manner: Manner) -> Iterator[str]:
    is_cut_short = expected.is_cut_short or found.is_cut_short
    if is_cut_short and expected.iterations != found.iterations:
        return
    ones, others = _files(expected, variation), _files(found, variation)
    for name in sorted(ones.keys() | others.keys()):
        if ("file", name) in variation.sources:
            continue
        if name not in others:
            yield f"it does not save `{name}`"
        elif name not in ones:
            yield f"it also saves `{name}`"
        elif ones[name].digest or others[name].digest:
            is_telling = manner.is_exact and not manner.has_more_weights and not is_cut_short
            is_steady = ("digest", name, ones[name].digest) not in variation.sources
            if is_telling and is_steady and ones[name] != others[name]:
                yield f"it saves other contents in `{name}`"
        else:
            yield from _line_differences(name, ones[name], others[name], variation, manner, is_cut_short)


def _line_differences(
    name: str, expected: SavedFile, found: SavedFile, variation: Variation, manner: Manner, is_cut_short: bool
) -> Iterator[str]:
    ones = _steady(_lines_in(name, expected), variation)
    others = _steady(_lines_in(name, found), variation)
    if manner.has_more_weights and len(others) > len(ones):
        # Keys are added, and an optimizer numbers its weights anew. The readouts hold what `torch.save` was given.
        return
    if (is_cut_short and expected.is_text) or expected.is_long or found.is_long:
        # It may end anywhere. A run is stopped with its buffers unwritten.
        whole = max(min(len(ones), len(others)) - 1, 0)
        ones, others = ones[:whole], others[:whole]
    for one, other in _unequal(ones, others, variation):
        yield _worded(f"it writes to `{name}`", one, other)


def _worded(action: str, expected: Line | None, found: Line | None) -> str:
    if expected and found:
        return f"{action} {found.quoted}, where {expected.quoted} was expected"
    if found:
        return f"{action} {found.quoted}, where nothing more was expected"
    assert expected is not None
    return f"{action} nothing more, where {expected.quoted} was expected"


def _printed(run: Run) -> dict[str, list[Line]]:
    """By the processes that train, and the first. A pool's or a loader's workers take their tasks in any order."""
    printed = {}
    for number, (process, record) in enumerate(run.records.items()):
        has_trained = record["backwards"] or record["steps"]
        if has_trained or (number == 0 and not run.stopped):
            own = (each for each in record["printed"] if not ASKS_AUTOGRAD.search(each["call"]))
            name = process if has_trained else "main"
            lines = [Line(each["text"], (name, each["call"]), each["iteration"], MOST_FIELDS) for each in own]
            printed.setdefault(name, []).extend(lines)
    return printed


def _files(run: Run, variation: Variation) -> dict[str, SavedFile]:
    """With a star for each part of a name that varies. Files that then share a name cannot be told apart."""
    files: dict[str, SavedFile] = {}
    for name, file in run.files.items():
        parts = [_steady_part(part, variation) for part in PurePath(name).parts]
        steady = str(PurePath(*parts))
        files[steady] = SavedFile() if steady in files else file
    return files


def _steady_part(part: str, variation: Variation) -> str:
    part = VARYING.sub("*", part)
    return part if variation.names is None or part in variation.names else "*"


def _parts_of_names(run: Run) -> set[str]:
    return {VARYING.sub("*", part) for name in run.files for part in PurePath(name).parts}


def _lines_in(name: str, file: SavedFile) -> list[Line]:
    """In an outline, a line's source is its key."""
    if not file.is_text:
        return [Line(text, (name, text.partition(": ")[0])) for text in file.lines]
    return [Line(text, (name, _form_of(text))) for text in file.lines]


def _form_of(text: str) -> tuple[str, int]:
    """Lines that begin with the same word and have as many fields are taken to come from one statement."""
    fields = FIELD.findall(text)
    word = "".join(fields[:1])
    return ("" if NUMBER.search(word) else word), len(fields)


def _by_source(run: Run, variation: Variation) -> dict[Hashable, list[Line]]:
    lines = [line for printed in _printed(run).values() for line in printed]
    for name, file in _files(run, variation).items():
        lines += [Line(name, ("file", name)), *_lines_in(name, file)]
        lines.append(Line("", ("digest", name, file.digest)))
    by_source: dict[Hashable, list[Line]] = {}
    for line in lines:
        by_source.setdefault(line.source, []).append(line)
    return by_source


def _steady(lines: Iterable[Line], variation: Variation) -> list[Line]:
    return [line for line in lines if line.text.strip() and line.source not in variation.sources]


def _unequal(
    expected: Sequence[Line], found: Sequence[Line], variation: Variation
) -> Iterator[tuple[Line | None, Line | None]]:
    for one, other in zip_longest(expected, found):
        if one is None or other is None or not _are_equal(one, other, variation):
            yield one, other


def _are_equal(expected: Line, found: Line, variation: Variation) -> bool:
    if expected.text == found.text:
        return True
    if len(expected.fields) != len(found.fields):
        return False
    # What is left of a sum that cancels out is a rounding error of its neighbours.
    sizes = (abs(float(number)) for number in NUMBER.findall(" ".join(expected.fields)) if "." in number)
    cancellation = 4 * FLOAT32 * max(filter(math.isfinite, sizes), default=0.0)
    for index, (one, other) in enumerate(zip(expected.fields, found.fields, strict=True)):
        allowance = variation.allowances.get((expected.source, index), 0.0)
        if not _are_alike(one, other, allowance + cancellation):
            return False
    return True


def _are_alike(one: str, other: str, allowance: float = 0.0) -> bool:
    if one == other or allowance == math.inf:
        return True
    numbers = _numbers_side_by_side(one, other)
    if numbers is None:
        return False
    return all(float(abs(first - second)) <= _tolerance(first, second) + allowance for first, second in numbers)


def _distance(one: str, other: str) -> float:
    numbers = _numbers_side_by_side(one, other)
    if numbers is None:
        return math.inf
    return max((float(abs(first - second)) for first, second in numbers), default=0.0)


def _numbers_side_by_side(one: str, other: str) -> list[tuple[Decimal, Decimal]] | None:
    """None if the words around them differ."""
    ones, others = NUMBER.split(one), NUMBER.split(other)
    if ones[::2] != others[::2]:
        return None
    return list(zip(map(Decimal, ones[1::2]), map(Decimal, others[1::2]), strict=True))


def _tolerance(first: Decimal, second: Decimal) -> float:
    """Whole numbers are counts, and have to be equal."""
    if _last_digit(first) == _last_digit(second) == 1:
        return 0.0
    tolerance = SAME_VALUE * float(abs(first))
    coarser = max(first, second, key=_last_digit)
    has_digits = len(coarser.as_tuple().digits) >= FEWEST_DIGITS
    if has_digits or _last_digit(coarser) <= 10.0**-FEWEST_DECIMALS:
        tolerance += _last_digit(coarser)
    return tolerance


def _last_digit(number: Decimal) -> float:
    return float(f"1e{number.as_tuple().exponent}")
