"""A statement that a patch adds or moves has to run on the paths that the run never took, too.

Each program is <<before|after>> the patch. The run never reached a line with `# never`, and never found the condition
on a line with `# always` false.
"""

import ast
import textwrap
from pathlib import Path

import pytest
from harness import ALTERNATIVES

from safegrad.source.text import SourceFile
from safegrad.verification.checks.paths import skipped_statements

PATH = Path("/project/main.py")


def doubts(body, header="for i, x in enumerate(batches):"):
    text = f"{header}\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
    old, new = (SourceFile(PATH, ALTERNATIVES.sub(side, text)) for side in (r"\1", r"\2"))
    ran = set()
    for statement in ast.walk(new.tree):
        if isinstance(statement, ast.stmt) and "# never" not in new.lines[statement.lineno - 1]:
            ran.add(statement)
            if isinstance(statement, ast.If) and "# always" not in new.lines[statement.lineno - 1]:
                ran.add(statement.test)
    places = {(str(PATH), node.lineno, node.col_offset, node.end_lineno, node.end_col_offset) for node in ran}
    return list(skipped_statements({PATH: old}, {PATH: new}, places))


SKIPPED = {
    "`finite` is false": """
        loss.backward()
        if finite:  # always
            opt.step()<<|
            opt.zero_grad()>>
    """,
    "`bad` is true": """
        loss.backward()
        if bad:
            print("skipped")  # never
        else:
            opt.step()<<|
            net.zero_grad()>>
    """,
    "`continue` runs": """
        <<opt.zero_grad()
        |>>loss.backward()
        if bad:
            continue  # never
        opt.step()<<|
        opt.zero_grad()>>
    """,
    "`break` runs": """
        loss.backward()
        opt.step()
        if done:
            break  # never<<|
        opt.zero_grad()>>
    """,
    "an exception is caught": """
        try:
            loss.backward()
            opt.step()<<|
            opt.zero_grad()>>
        except RuntimeError:
            print("out of memory")  # never
    """,
    "`norm < 10` is false": """
        loss.backward()
        if i % 4 == 3:
            if norm < 10:  # always
                opt.step()<<|
                opt.zero_grad()>>
    """,
    "`ok` is false": """
        loss.backward()
        if ok:  # always
            opt.step()<<|
            hidden = hidden.detach()>>
    """,
    "`ready` is false": """
        loss.backward()
        <<opt.step()|if ready:  # always
            opt.step()>>
    """,
    "would clear what accumulates": """
        is_due = (i + 1) % every == 0<<|
        opt.zero_grad()>>
        loss.backward()
        if is_due:  # always
            opt.step()
    """,
}
SERVED = {
    "a clearing before the backward": """
        <<|opt.zero_grad()
        >>loss.backward()
        if finite:  # always
            opt.step()
    """,
    "a clearing on each way": """
        loss.backward()
        if bad:<<|
            opt.zero_grad()  # never>>
            continue  # never
        opt.step()<<|
        opt.zero_grad()>>
    """,
    "a way out before the backward": """
        if bad:
            continue  # never
        loss.backward()
        opt.step()<<|
        opt.zero_grad()>>
    """,
    "a guard that the run took both ways": """
        loss.backward()
        if tokens > budget:
            opt.step()<<|
            opt.zero_grad()>>
    """,
    "an accumulation over one batch": """
        loss.backward()
        if (i + 1) % every == 0:  # always
            opt.step()<<|
            opt.zero_grad()>>
    """,
    "a guard that raises": """
        loss.backward()
        if finite:
            opt.step()<<|
            opt.zero_grad()>>
        else:
            raise ValueError  # never
    """,
    "a clipping beside its step": """
        <<clip_grad_norm_(weights, 1)
        |>>loss.backward()
        if finite:  # always<<|
            clip_grad_norm_(weights, 1)>>
            opt.step()
    """,
    "a guard around the backward and the step": """
        <<opt.zero_grad()
        loss.backward()
        opt.step()|if loss.requires_grad:
            opt.zero_grad()
            loss.backward()
            opt.step()>>
    """,
    "a step that is delayed, and a backward that is deleted": """
        first.backward()
        <<opt.step()
        second.backward()
        |>>third.backward()
        opt.step()
    """,
    "a condition that is about something else": """
        loss.backward()
        opt.step()<<|
        if hidden is not None:  # always
            hidden = hidden.detach()>>
    """,
    "a statement that is edited where it stands": """
        loss.backward()
        if bad:
            continue  # never
        opt.step()
        total += loss<<|.item()>>
    """,
}


@pytest.mark.parametrize("reason", SKIPPED)
def test_a_path_that_skips_it(reason):
    [doubt] = doubts(SKIPPED[reason])
    assert reason in doubt


@pytest.mark.parametrize("name", SERVED)
def test_no_path_skips_it(name):
    assert doubts(SERVED[name]) == []


def test_a_function_that_steps_for_its_callers_backward():
    body = """
        if not finite():
            return  # never
        opt.step()<<|
        opt.zero_grad()>>
    """
    [doubt] = doubts(body, header="def update():")
    assert "`return` runs at line 3" in doubt
