"""A keyword that a codemod adds follows the call's own layout."""

import pytest

from safegrad.codemods.editing.expressions import rewritten, with_keyword


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("f(a, b)", "f(a, b, k=1)"),
        ("f(\n    a, b\n)", "f(\n    a, b, k=1\n)"),
        ("f(\n    a,  # one\n    b,\n)", "f(\n    a,  # one\n    b,\n    k=1,\n)"),
        ("f(a,\n  b)", "f(a,\n  b,\n  k=1)"),
        ("f(\n    a,\n    b,  # two\n)", "f(\n    a,\n    b, k=1,  # two\n)"),
    ],
)
def test_a_new_keyword_gets_a_line_of_its_own_where_the_arguments_have(call, expected):
    assert rewritten(call, lambda node: with_keyword(node, "k", "1")) == expected
