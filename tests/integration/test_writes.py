"""Writes inside checkpoints, under `vmap` and to views: what is declined, and which patches are refused."""

import textwrap

import pytest
from harness import PRELUDE, cases, judge_of, repair

REPAIRED = {
    case.id: case.values[0] for name in ("overwritten", "illegal_write") for case in cases(f"{name}/repaired.txt")
}
DECLINED = {
    "outlives the `vmap`": """\
        net = mlp(3, 2)
        total = torch.zeros(2)
        def add(v):
            total.add_(v)
            return v.square()
        torch.vmap(add)(net(torch.randn(5, 3))).mean().backward()
        print(total)
        """,
    "its base is used afterwards": """\
        net = mlp(3, 2)
        both = torch.ones(5, 4)
        with torch.no_grad():
            left = both[:, :2]
        left += net(torch.randn(5, 3))
        (both.square().mean() + left.mean()).backward()
        """,
}
# A case, a line of it, and a replacement that runs and trains wrongly.
WRONG = [
    ("two writes inside a reentrant checkpoint", "weights.masked_fill_(h < 0, 0.1)\n", "weights = weights.data + 0\n"),
    ("a write inside a checkpoint that is not reentrant", "h *= 3", "h.mul_(3)"),
    ("a reentrant checkpoint that scales its input", "h *= 2", "h.data *= 2"),
    ("a reentrant checkpoint that scales its input", "h *= 2", "h = h * 2 if h.is_leaf else h.mul_(2)"),
    ("a part of a split that its base shows", "size *= 3", "size = size * 3"),
    ("uneven chunks that a loop scales for their base", "h.chunk(3, 1)", "h.tensor_split(3, 1)"),
    ("a matrix filled under vmap", "    return m\n", "    return m\nskew = lambda v: v.outer(v)\n"),
    ("a slice taken under no_grad and then added to", "torch.no_grad()", "torch.enable_grad()"),
    ("frozen statistics that a later forward updates", "    net.train()\n", ""),
]


@pytest.mark.parametrize("reason", DECLINED)
def test_a_write_with_no_clear_meaning_is_declined(reason, runner, tmp_path):
    written = PRELUDE + textwrap.dedent(DECLINED[reason])
    result, patched = repair(runner, tmp_path, written)
    assert patched == written
    assert reason in "\n".join(result.details)


@pytest.mark.parametrize(("name", "old", "new"), WRONG)
def test_a_wrong_patch_is_refuted(name, old, new, runner, tmp_path):
    written = REPAIRED[name].written
    assert old in written
    assert judge_of(runner, tmp_path, written)(written.replace(old, new)).status == "refuted"


def test_an_ordinary_error_of_shapes_is_no_write_under_vmap(runner, tmp_path):
    written = PRELUDE + "torch.zeros(2).add_(torch.ones(5, 2))\n"
    assert not repair(runner, tmp_path, written)[0].findings


def test_a_write_that_a_checkpoint_never_recomputes_is_no_fault(runner, tmp_path):
    written = PRELUDE + textwrap.dedent("""\
        from torch.utils.checkpoint import checkpoint

        net = mlp(3, 3)
        checkpoint(lambda x: net(x).sigmoid().add_(1), torch.randn(5, 3), use_reentrant=False).sum().backward()
        """)
    assert repair(runner, tmp_path, written)[0].status == "clean"
