"""What is kept of an exception's message, and which of several processes' exceptions is shown."""

import pytest
import torch
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.multiprocessing import ProcessRaisedException

from safegrad.probe.failures import describe_failure, summary
from safegrad.probe.patches import Patches
from safegrad.probe.protocol import blank_record
from safegrad.verification.running.runs import Run

LOST = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1234")


def problem(*errors):
    failures = [describe_failure(error, 1, 1) for error in errors]
    return Run({str(index): {**blank_record(), "failure": each} for index, each in enumerate(failures)}, 1).problem


def child_failed(*codes):
    return ChildFailedError("main.py", {rank: ProcessFailure(rank, 0, code, "") for rank, code in enumerate(codes)})


def test_the_end_of_a_long_error_of_torchs_is_kept():
    loss = torch.ones(1, requires_grad=True).exp()
    loss.backward()
    with pytest.raises(RuntimeError) as raised:
        loss.backward()
    assert problem(raised.value).endswith(str(raised.value)[-100:])


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("", ""),
        ("It broke.\nSizes: 3, 4\n  Hint: clone it\nbefore the call.", "It broke. Hint: clone it before the call."),
        ("backend='x' raised:\nKeyError: 1\n\nSet TORCH_LOGS=+dynamo for more", "backend='x' raised: KeyError: 1"),
        ("It broke\n\nfrom user code:\n  File 'a.py'\n    Call(use)", "It broke"),
    ],
)
def test_later_lines_are_kept_where_they_name_a_cure(message, expected):
    assert summary(message) == expected


def test_data_is_cut_and_the_cure_after_it_is_not():
    kept = summary("Missing keys: " + "a.weight, " * 999 + "b. They differ. Pass `strict=False` to load the rest.")
    assert len(kept) < 600 and kept.startswith("Missing keys") and kept.endswith("`strict=False` to load the rest.")


def test_a_ranks_error_comes_before_its_peers_and_its_launchers():
    assert problem(child_failed(1, 1), ValueError("no shard"), LOST) == "fails with ValueError: no shard"


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ((1, -9), "rank 1 was killed by SIGKILL"),
        ((-15, 3), "rank 1 exits with status 3"),
        ((1, 1), "a rank exits with status 1"),
    ],
)
def test_a_rank_that_left_no_exception_is_named(codes, expected):
    assert problem(child_failed(*codes), LOST) == f"fails because {expected}"


def test_a_ranks_error_is_read_from_its_launchers_where_it_left_no_record():
    trace = "\n\n-- Process 1 terminated:\nTraceback (most recent call last):\n"
    trace += '  File "a.py", line 1\n    f()\nKeyError: 3\n'
    assert problem(ProcessRaisedException(trace, 1, 0)) == "fails because rank 1 fails with KeyError: 3"


def test_the_programs_code_is_not_blamed_where_only_the_probe_made_it_run():
    class Proxy:
        def __getattr__(self, name):
            raise LookupError(name)

    def origin(action):
        with pytest.raises(LookupError) as raised:
            action()
        return describe_failure(raised.value, 1, 1)["origin"]

    assert origin(lambda: Patches().replace(Proxy(), "weight", None)) == "safegrad"
    assert origin(lambda: Proxy().weight) == "program"
