"""Programs with a tempting wrong patch, and the outcomes that their headers record. See tests/outcomes.py."""

import pytest
from harness import ROOT, with_sample
from outcomes import cases_in, outcome_of_fix, outcomes_of_verify, record


def cases(pattern, *marks):
    paths = sorted((ROOT / "tests" / "cases").glob(pattern))
    return [pytest.param(case, id=case.name, marks=marks) for path in paths for case in cases_in(path)]


FAMILIES = sorted(path.parent.name for path in ROOT.glob("tests/cases/*/reported.txt"))
REPORTED = [case for family in FAMILIES for case in with_sample(3, cases(f"{family}/reported.txt"))]
ALL = [*REPORTED, *cases("misleading/*.txt", pytest.mark.outcomes)]


@pytest.mark.parametrize("case", ALL)
def test_verify_refuses_the_tempting_patch_and_judges_the_meant_one_as_recorded(case, runner, tmp_path):
    meant, tempting = outcomes_of_verify(case, runner, tmp_path)
    assert tempting == "refused"
    assert meant == case.expected.get("meant", meant)


@pytest.mark.outcomes
@pytest.mark.parametrize("case", ALL)
def test_fix_writes_no_wrong_patch_and_ends_as_recorded(case, runner, tmp_path):
    found = outcome_of_fix(case, runner, tmp_path)
    assert found != "WRONG"
    assert found == case.expected.get("fix", found)


def test_recording_changes_only_the_header_of_its_case(tmp_path):
    path = tmp_path / "batch.txt"
    path.write_text("=== a: one [sic]: fault\nx = <<1|2|3>>\n=== ab [meant=refuted]: another\ny = 1\n")
    first, second = cases_in(path)
    assert (first.expected, second.expected) == ({}, {"meant": "refuted"})
    assert [program[-2] for program in (first.written, first.meant, first.tempting)] == ["1", "2", "3"]

    record(first, "declined", "unverified")
    record(first, "right", "verified")
    assert path.read_text() == (
        "=== a [fix=right meant=verified]: one [sic]: fault\nx = <<1|2|3>>\n=== ab [meant=refuted]: another\ny = 1\n"
    )
