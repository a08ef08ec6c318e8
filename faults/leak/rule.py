"""The rule for graphs that pile up."""

from ...probe.vocabulary import Kind
from ..rule import Family, Rule, Symptom

LEAK = Kind("leak")

_LOOP = """\
total = 0
for _ in range(8):
    loss = net(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss{}
"""

SG861 = Rule(
    code="SG861",
    name="value kept with its graph",
    explanation=(
        "A running total or a container keeps each pass's loss, metric or prediction, and with it that pass's graph, "
        "so memory grows with the steps. The fix detaches the value as it is kept, and changes no number. A history "
        "that a later backward uses, and a window of bounded length, are left alone."
    ),
    before=_LOOP.format(""),
    after=_LOOP.format(".detach()"),
    symptoms=(
        Symptom(
            LEAK,
            piles_up=True,
            headline="{} is kept with its graph on each pass, and no backward uses it",
            located_by=("reads", "added", "made"),
            codemods=("graphs.keep_detached",),
            reading="release",
        ),
    ),
)

FAMILY = Family(rules=(SG861,), readings={"release": "train as before, and keep no graph that is not used"})
