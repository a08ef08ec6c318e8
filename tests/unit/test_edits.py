"""Properties of edits, hunks and diffs, over generated files. The examples are the same at every run."""

import ast
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from surface import FAULTY, git_apply

import safegrad
from safegrad.source.diffs import hunks, span_before, undo, unified_diff
from safegrad.source.text import Edit, SourceFile, Span, apply_edits

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PATH = Path("/project/a.py")
ENDS = st.sampled_from(["\n", "\r\n", "\r"])
PIECES = st.sampled_from(["a", "b", "é", " ", "\t", "\f", "\n", "\r\n", "\r", "-- ", "\\"])
TEXTS = st.lists(PIECES, max_size=20).map("".join)
CODINGS = st.sampled_from([("", "utf-8"), ("", "utf-8-sig"), ("# coding: latin-1\n", "iso-8859-1")])
LINES = st.lists(st.sampled_from(["a", "b", "c", "  d"]), max_size=8)
BEFORE_A_NAME = st.sampled_from(["", "\f", "'é𝓛'; ", "'\u2028\x0b'; "])
NAMES = st.sampled_from(["x", "größe"])


def one(text, encoding="utf-8"):
    return {PATH: SourceFile(PATH, text, encoding)}


@st.composite
def edits_of(draw, text):
    cuts = sorted(draw(st.sets(st.integers(0, len(text)), max_size=6)))
    edits = []
    for start, cut in zip(cuts[::2], cuts[1::2], strict=False):
        end = draw(st.sampled_from([start, cut]))  # an insertion, or a replacement
        edits.append(Edit(PATH, start, end, draw(TEXTS)))
    return edits


@seeded
@given(TEXTS, CODINGS)
def test_reading_and_writing_keep_every_byte(text, coding):
    data = (coding[0] + text).encode(coding[1])
    file = SourceFile.decode(PATH, data)
    assert file.encode() == data
    assert "".join(file.lines) == coding[0] + text


@seeded
@given(TEXTS, st.data())
def test_edits_in_any_order_change_only_their_own_stretches(text, data):
    edits = data.draw(edits_of(text))
    expected = text
    for edit in reversed(edits):
        expected = expected[: edit.start] + edit.text + expected[edit.end :]
    assert apply_edits(one(text), data.draw(st.permutations(edits * 2)))[PATH].text == expected


def test_overlapping_edits_are_refused():
    with pytest.raises(ValueError, match="overlapping"):
        apply_edits(one("abcd"), [Edit(PATH, 0, 2, "x"), Edit(PATH, 1, 3, "y")])


@seeded
@given(st.lists(st.tuples(BEFORE_A_NAME, NAMES, ENDS), min_size=1))
def test_a_place_from_the_parser_is_the_same_place_in_the_text(lines):
    file = SourceFile(PATH, "".join(map("".join, lines)))
    names = [node for node in ast.walk(file.tree) if isinstance(node, ast.Name)]
    spans = sorted(Span(PATH, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset) for node in names)
    assert [file.segment(span) for span in spans] == [name for _, name, _ in lines]


@seeded
@given(TEXTS, CODINGS, st.data())
def test_git_applies_every_diff(text, coding, data):
    old = one(text, coding[1])
    new = apply_edits(old, data.draw(edits_of(text)))
    assume(old != new)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, PATH.name).write_bytes(old[PATH].encode())
        git_apply(unified_diff(old, new, PATH.parent), folder)
        assert Path(folder, PATH.name).read_bytes() == new[PATH].encode()


@seeded
@given(LINES.filter(bool), LINES.filter(bool), ENDS, st.booleans(), st.data())
def test_any_hunks_can_be_taken_back_and_the_rest_stay(before, after, end, has_final_newline, data):
    def saved(lines):
        final_newline = end if has_final_newline else ""
        return one(end.join(lines) + final_newline)

    old, new = saved(before), saved(after)
    expected = list(after)
    chosen = [hunk for hunk in hunks(old, new) if data.draw(st.booleans())]
    for hunk in reversed(chosen):
        expected[hunk.new.start - 1 : hunk.new.stop - 1] = before[hunk.old.start - 1 : hunk.old.stop - 1]
    assert apply_edits(new, [undo(hunk, old, new) for hunk in chosen]) == saved(expected)
    assert apply_edits(new, [undo(hunk, old, new) for hunk in hunks(old, new)]) == old


@seeded
@given(LINES.filter(bool), LINES.filter(bool))
def test_an_unchanged_line_is_traced_back_to_itself(before, after):
    old, new = one("\n".join(before)), one("\n".join(after))
    changed = {line for hunk in hunks(old, new) for line in hunk.new}
    for line, text in enumerate(after, 1):
        span = span_before(Span(PATH, line, 0, line, 1), old, new)
        assert 1 <= span.line <= len(before)
        assert span.column == -1 if line in changed else before[span.line - 1] == text


@settings(seeded, max_examples=60)
@given(CODINGS, st.sampled_from(["", "\t", "  "]), st.booleans(), st.data())
def test_a_fix_adds_its_clone_and_nothing_else(coding, indent, has_final_newline, data):
    text = coding[0] + "import torch\n" + ("if __name__ == '__main__':\n" if indent else "")
    for line in FAULTY.splitlines()[2:]:
        above = data.draw(st.sampled_from(["", "\n", "\f\n", "# é\r\n"]))
        start = data.draw(st.sampled_from(["", "'ü'; "]))
        after = data.draw(st.sampled_from(["", " ", ";", "\t# ß"]))
        text += above + indent + start + line + after + data.draw(ENDS)
    saved = (text if has_final_newline else text.rstrip("\r\n")).encode(coding[1])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.py").write_bytes(saved)
        assert safegrad.fix(folder, verify=False).exit_code == 0
        assert Path(folder, "a.py").read_bytes() == saved.replace(b"w * x", b"w * x.clone()")
