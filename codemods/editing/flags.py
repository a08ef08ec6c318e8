"""Sets a flag where it is chosen, and not in the helper that only passes it on, which other callers share.

def act(x, inplace=False):
    return F.relu(x, inplace=inplace)

h = act(h, inplace=True)  # here
"""

import ast
from collections.abc import Iterator, Sequence

from ...analysis.syntax import Function, Syntax, called_name, keyword, names_bound, parameters_of, passed_for
from ...source.text import Edit, Span
from ..candidate import Project
from .expressions import replace, set_keyword


def set_by_caller(project: Project, stack: Sequence[Span], flag: str, value: str) -> Iterator[Edit]:
    """For the call that the stack ends in. There is no edit unless its function is given that flag."""
    calls = [next(project.calls([span], ""), None) for span in stack]
    if not calls or calls[0] is None:
        return
    syntax, call = calls[0]
    given = keyword(call, flag)
    edit = None
    for caller in calls[1:]:
        if caller is None or not isinstance(given, ast.Name) or not _is_passed_on(syntax, given):
            break
        parameter, helper = given.id, syntax.scope(given)
        syntax, call = caller
        # Other code may stand between two of the program's frames, as `nn.Sequential` does.
        if getattr(helper, "name", "") not in (called_name(call), "__init__") and not keyword(call, parameter):
            break
        given = passed_for(parameter, helper, call)
        edit = replace(syntax, given, value) if given else set_keyword(syntax, call, parameter, value)
    if edit:
        yield edit


def _is_passed_on(syntax: Syntax, name: ast.Name) -> bool:
    function = syntax.scope(name)
    if not isinstance(function, Function):
        return False
    return name.id in parameters_of(function) and name.id not in names_bound(*function.body)
