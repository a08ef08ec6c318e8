"""Generated programs whose gradients are known. Faults are injected, and right patches are damaged.

Each block is written twice: in a functional form, and in place. What a program prints when it runs here, without
safegrad, decides whether a patch is right.
"""

import re

import pytest
from harness import ALTERNATIVES, CRASHING, FIXED, PRELUDE, judge_of, printed, repair
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

# The functional form, then the faulty one. `h` is the activation, and `layer` a Linear of the block's own.
BLOCKS = [
    ("h = layer(h).tanh()\nh = h + x", "h = layer(h).tanh()\nh += x"),
    ("h = layer(h).sigmoid()\nh = h * 3", "h = layer(h).sigmoid()\nh.mul_(3)"),
    ("g = layer(h)\nh = g.sin() + (g - 1)", "g = layer(h)\nh = g.sin()\ng -= 1\nh = h + g"),
    ("h = layer(h).softmax(1)\nh = h * torch.tensor([0.0, 1, 1, 1])", "h = layer(h).softmax(1)\nh[:, 0] = 0"),
    (
        "h = layer(h)\nh = torch.stack([h[:, 0], h[:, 0].cos(), h[:, 2], h[:, 3]], 1)",
        "h = layer(h)\nh[:, 1] = h[:, 0].cos()",
    ),
    (
        "a, b = layer(h).chunk(2, 1)\nh = torch.cat([a * 2, b], 1)",
        "a, b = layer(h).chunk(2, 1)\na *= 2\nh = torch.cat([a, b], 1)",
    ),
    (
        "h = layer(h) * torch.full((4,), 0.5) + 0.25",
        "m = torch.full((4,), 0.5)\nh = layer(h) * m\nm.data.fill_(0.25)\nh = h + m",
    ),
    ("h = torch.add(layer(h), x)", "g = torch.empty(5, 4)\ntorch.add(layer(h), x, out=g)\nh = g"),
]
TEMPLATE = """\
layers = nn.ModuleList(nn.Linear(4, 4) for _ in range({count}))
opt = torch.optim.{optimizer}
state = torch.ones(5, 4)
for x in torch.randn(4, 5, 4):
    h = x + 0.5 * state
{blocks}
    loss = (h - x.cos()).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    state = {state}
show(layers)
"""
OPTIMIZERS = ["SGD(layers.parameters(), lr=0.3)", "SGD(layers.parameters(), lr=0.1, momentum=0.9)"]
DAMAGES = {
    "a stray detach": (".square().mean()", ".mul(h.detach() - x.cos()).mean()"),
    "a detach between blocks": ("layers[1](h)", "layers[1](h.detach())"),
    "a dropped write": ("    state = h.detach()\n", ""),
    "a dropped zero_grad": ("    opt.zero_grad()\n", ""),
    "a moved zero_grad": ("    opt.zero_grad()\n    loss.backward()\n", "    loss.backward()\n    opt.zero_grad()\n"),
    "a step too early": ("    loss.backward()\n    opt.step()\n", "    opt.step()\n    loss.backward()\n"),
    "a loss that is slightly off": ("loss.backward()", "(1.001 * loss).backward()"),
}
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@st.composite
def programs(draw):
    """A right program, and the same one with at least one fault."""
    blocks = draw(st.lists(st.sampled_from(BLOCKS), min_size=2, max_size=4))
    faults = draw(st.sets(st.integers(0, len(blocks)), min_size=1, max_size=3))
    optimizer = draw(st.sampled_from(OPTIMIZERS))

    def text(faulty):
        chosen = [block[index in faulty].replace("layer(", f"layers[{index}](") for index, block in enumerate(blocks)]
        body = "\n".join("    " + line for block in chosen for line in block.splitlines())
        state = "h" if len(blocks) in faulty else "h.detach()"
        return PRELUDE + TEMPLATE.format(count=len(blocks), optimizer=optimizer, blocks=body, state=state)

    return text(()), text(faults)


@pytest.mark.parametrize("count", [8, pytest.param(16, marks=pytest.mark.outcomes)])
def test_a_written_patch_restores_the_gradients(count, runner, tmp_path, capsys):
    @settings(seeded, max_examples=count)
    @given(programs())
    def check(program):
        right, faulty = program
        result, patched = repair(runner, tmp_path, faulty)
        assert result.status == "verified", (result.summary, result.details)
        assert printed(patched, capsys) == pytest.approx(printed(right, capsys), rel=1e-5)

    check()


@pytest.mark.parametrize("count", [4, pytest.param(12, marks=pytest.mark.outcomes)])
def test_the_right_patch_is_verified_and_damaged_ones_are_refuted(count, runner, tmp_path, capsys):
    @settings(seeded, max_examples=count)
    @given(programs(), st.sets(st.sampled_from(sorted(DAMAGES)), min_size=3, max_size=4))
    def check(program, damages):
        right, faulty = program
        judge = judge_of(runner, tmp_path, faulty)
        assert judge(right).status == "verified"
        for name in sorted(damages):
            damaged = right.replace(*DAMAGES[name])
            assume(printed(damaged, capsys) != printed(right, capsys))
            verdict = judge(damaged)
            # Without its write the state starts afresh, which is a reading that only the user can choose.
            assert verdict.status == "refuted" or verdict.awaits_choice, (name, verdict)

    check()


def test_a_refusal_names_the_step_the_parameter_and_the_amount(runner, tmp_path):
    late = FIXED.replace("for x in torch.randn(4, 5, 3)", "for n, x in enumerate(torch.randn(4, 5, 3))")
    verdict = judge_of(runner, tmp_path, CRASHING)(late.replace("loss.backward()", "(loss * (1 + (n > 1))).backward()"))
    amount = re.match(r"at step 3, the gradient of `net\[0\].weight` differs by about (\d+)%", verdict.reason)
    assert 50 < int(amount[1]) < 200


@pytest.mark.parametrize(
    "unreached",
    ["def evaluate(x):\n    return net(x){}\n", "if len(x) > 99:\n    print(net(x){})\n"],
    ids=["function", "branch"],
)
def test_a_patch_whose_lines_never_ran_is_not_verified(unreached, runner, tmp_path):
    judge = judge_of(runner, tmp_path, CRASHING + unreached.format(""))
    assert judge(FIXED + unreached.format("")).status == "verified"
    verdict = judge(FIXED + unreached.format(".detach()"))
    assert verdict.status == "unverified"
    assert verdict.reason.endswith("is changed, but never ran")


def test_hiding_the_fault_is_refuted(runner, tmp_path):
    judge = judge_of(runner, tmp_path, CRASHING)
    blanket = "torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t).__enter__()\nnet = "
    assert "switches off the checks" in judge(CRASHING.replace("net = ", blanket)).reason
    assert judge(CRASHING.replace("x.mul_", "x.data.mul_")).status == "refuted"


def test_a_patch_must_keep_what_the_caller_sees_of_a_write(runner, tmp_path):
    judge = judge_of(runner, tmp_path, CRASHING + "print(x.sum().item())\n")
    verdict = judge(CRASHING.replace("x.mul_(2)", "x.mul(2)") + "print(x.sum().item())\n")
    assert (verdict.status, "the value that `print(x.sum().item())` reads" in verdict.reason) == ("refuted", True)


def test_a_patch_must_keep_the_buffers(runner, tmp_path):
    def normalised(text, options=""):
        return text.replace("mlp(3, 3)", f"nn.Sequential(nn.BatchNorm1d(3{options}), mlp(3, 3))")

    verdict = judge_of(runner, tmp_path, normalised(CRASHING))(normalised(FIXED, ", momentum=0.2"))
    assert (verdict.status, "buffer running_mean" in verdict.reason) == ("refuted", True)


def test_a_retained_graph_must_not_grow(runner, tmp_path):
    text = PRELUDE + (
        "net, source = mlp(3, 3), torch.ones(3, requires_grad=True)\nopt, state = sgd(net), source\n"
        "for x in torch.randn(5, 3):\n    state = state.sin()\n    opt.zero_grad()\n"
        "    net(x + state).square().sum().backward()\n    opt.step()\n"
    )
    verdict = judge_of(runner, tmp_path, text)(text.replace("backward()", "backward(retain_graph=True)"))
    assert (verdict.status, "grows with every step" in verdict.reason) == ("refuted", True)


def test_a_refactoring_of_a_correct_program_is_judged_too(runner, tmp_path):
    judge = judge_of(runner, tmp_path, FIXED)
    assert judge(FIXED.replace(".square().mean()", ".pow(2).sum() / 15")).status == "verified"
    assert judge(FIXED.replace(".square().mean()", ".pow(2).sum() / 14")).status == "refuted"


def test_a_clipping_must_not_leave_a_condition_that_was_always_true(runner, tmp_path):
    program = """\
net, limit = mlp(3, 3), 0.1
opt = sgd(net)
for x in torch.randn(4, 5, 3):
    opt.zero_grad()
    net(x).square().sum().backward()
<<    opt.step()
    if limit:
        nn.utils.clip_grad_norm_(net.parameters(), limit)|    nn.utils.clip_grad_norm_(net.parameters(), limit)
    opt.step()>>
"""
    written, patched = (PRELUDE + ALTERNATIVES.sub(side, program) for side in (r"\1", r"\2"))
    verdict = judge_of(runner, tmp_path, written)(patched)
    assert (verdict.status, "would now also run if `limit` is false" in verdict.reason) == ("unverified", True)
