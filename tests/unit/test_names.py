"""The index of names, the slicer, and what they say of carried state."""

import ast
import textwrap
from pathlib import Path

import pytest

from safegrad.analysis.findings import Finding, Site
from safegrad.analysis.index import index_of
from safegrad.analysis.resets import first_values, is_in_a_loop, lists_behind, resets_of
from safegrad.analysis.slicing import backward_slice, feeding, flow_of
from safegrad.analysis.syntax import statements_in, syntax_of
from safegrad.faults.stale_graph.rule import SPENT
from safegrad.source.text import SourceFile

PATH = Path("/project/main.py")


def source(text):
    return SourceFile(PATH, textwrap.dedent(text))


def marked(file, mark):
    return [number for number, line in enumerate(file.lines, 1) if line.rstrip().endswith(f"# {mark}")]


def backward_in(file):
    return index_of(file).syntax.statement(index_of(file).method_calls("backward")[0])


def test_a_slice_ends_at_the_last_assignment_and_follows_updates():
    file = source("""
        x = stale()
        x = encode(batch)  # taken
        print(x)
        self.parts = []  # taken
        self.other = []
        self.parts.append(x)  # taken
        scales = [1, 1]  # taken
        scales[0] = 2  # taken
        loss = combine(self.parts, scales)  # taken
    """)
    flows = {statement.lineno: flow_of(statement) for statement in file.tree.body}
    assert backward_slice(flows, ["loss"]) == marked(file, "taken")


def test_a_current_step_runs_again_only_to_restart_a_total():
    file = source("""
        x = batch.float()
        total = 0
        total += net(x)
    """)
    flows = {statement: flow_of(statement) for statement in file.tree.body}
    first, start, addition = flows
    assert backward_slice(flows, ["total"]) == [first, start, addition]
    assert backward_slice(flows, ["total"], current=[first, start]) == [start, addition]
    assert backward_slice(flows, [], always=[addition], current=[first]) == [start, addition]


def test_a_comprehension_neither_sets_nor_updates_its_own_variable():
    flow = flow_of(ast.parse("outputs = [model(x) for model in models]"))
    assert (flow.sets, flow.updates) == ({"outputs"}, set())


def test_either_branch_may_feed_a_result():
    file = source("""
        count = [a for a in b]
        if flag:
            self.loss = a  # feeds
        else:
            self.loss = b  # feeds
        self.loss.backward()
    """)
    found = feeding(statements_in(file.tree), backward_in(file))
    assert [statement.lineno for statement in found] == marked(file, "feeds")


def test_the_index_tells_scopes_and_owners_apart():
    file = source("""
        h = 1
        def f(h):
            self.h, other.h = 2, 3
            return h
        def g():
            return h
    """)
    index, (_, f, g) = index_of(file), file.tree.body
    assert [ast.unparse(node) for node in index.named("h")] == ["h", "self.h", "other.h", "h", "h"]
    assert [value.value for value in index.values_of("self.h", f)] == [2]
    assert index.values_of("self.h", g) == []
    assert [node.lineno for node in index.visible("h", f.body[0])] == [3, 5]
    assert [node.lineno for node in index.visible("h", g.body[0])] == [2, 7]


def test_equal_files_do_not_share_nodes():
    one, other = source("x = 1\n"), source("x = 1\n")
    assert syntax_of(one).tree is one.tree and syntax_of(other).tree is other.tree
    assert index_of(other).syntax is syntax_of(other)


def resets(file, read):
    span = index_of(file).syntax.span(next(node for node in index_of(file).spelled(read) if is_argument(file, node)))
    return list(resets_of(Finding("SG201", SPENT, span, "", sites={"reads": (Site(span),)}), {PATH: file}))


def is_argument(file, node):
    return isinstance(index_of(file).parents[node], ast.Call)


def test_the_resets_of_an_attribute():
    file = source("""
        class Net:
            h: Tensor = None
            def __init__(self):
                self.h = zeros()
            def forward(self, x):
                if self.h is None:
                    self.h = zeros()
                self.h = cell(x, self.h)
            def reset(self):
                self.h.zero_()  # reset
                self.h, self.c = zeros(), zeros()  # reset
        net.h = None  # reset
    """)
    assert [span.line for span in resets(file, "self.h")] == marked(file, "reset")


@pytest.mark.parametrize("reset", ["h = zeros()", "h: Tensor = zeros()", "[h, c] = start()", "c = h = zeros()"])
def test_a_variable_is_reset_however_that_is_spelt(reset):
    file = source(f"""
        def elsewhere():
            h = zeros()
        for epoch in epochs:
            {reset}
            for x in batches:
                h = cell(x, h)
    """)
    [found] = resets(file, "h")
    assert found.line == 5 and is_in_a_loop(found, {PATH: file})


def test_first_values_and_the_lists_behind_a_loss():
    file = source("""
        class Agent:
            def __init__(self):
                self.register_buffer("baseline", zeros())
            def act(self):
                self.baseline = other()
                self.log_probs.append(x), self.rewards.append(y), self.history.append(z)
        total = 0.0
        for episode in episodes:
            terms = []
            for log_prob, reward in zip(agent.log_probs, agent.rewards):
                terms.append(log_prob * reward)
            print(agent.history)
            total = sum(terms)
            total.backward()
    """)
    arguments = backward_in(file), syntax_of(file), {PATH: file}
    assert lists_behind(*arguments) == ["agent.log_probs", "agent.rewards"]
    assert [ast.unparse(value) for _, value in first_values("agent.baseline", *arguments)] == ["zeros()"]
    assert [ast.unparse(value) for _, value in first_values("total", *arguments)] == ["0.0"]
