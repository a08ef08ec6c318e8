"""The edit that a live watch shows. Nothing has verified it, so what the run has seen has to support it."""

import re
import textwrap

import pytest
from harness import PRELUDE, printed, repair, write
from watching import in_a_fork

GAN = """\
maker, critic = mlp(3, 2), mlp(2, 1)
maker_opt, critic_opt = sgd(maker), sgd(critic)
for real in torch.randn(4, 5, 2):
    fake = maker(torch.randn(5, 3))
    critic_opt.zero_grad()
    (critic(fake).mean() - critic(real).mean() / fake.shape[0]).backward()
    critic_opt.step()
    maker_opt.zero_grad()
    critic(fake).mean().neg().backward()
    maker_opt.step()
show(maker, critic)
"""
DETACHED_GAN = GAN.replace("(critic(fake).mean() -", "(critic(fake.detach()).mean() -")
PENALISED = """\
class Model(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.penalty = self.weight.square().sum()
    def fit(self):
        opt = sgd(self)
        for x in torch.randn(4, 5, 3):
            opt.zero_grad()
            (self(x).mean() + self.penalty).backward(retain_graph=True)
            opt.step()
model = Model()
"""
NAN_LABELS = """\
class Known(nn.Module):
    each = nn.MSELoss(reduction="none")
    def forward(self, y, labels):
        return self.each(y, labels)[labels.isfinite()].mean()
net = mlp(3, 3)
opt = sgd(net)
for x in torch.randn(4, 5, 3):
    opt.zero_grad()
    Known()(net(x), x.masked_fill(x > 1, torch.nan)).backward()
    opt.step()
show(net)
"""


@pytest.fixture
def advice(tmp_path):
    """The report, and the program with the edit that it shows."""

    def watch(program):
        text = textwrap.dedent(program)
        _, warnings, raised, _ = in_a_fork(write(tmp_path, {"main.py": PRELUDE + text}), {}, "")
        report = warnings + raised
        assert re.search("^SG", report, re.MULTILINE), report
        old, new = (re.findall(rf"^   {sign} +(.+)", report, re.MULTILINE) for sign in ("-", r"\+"))
        return report, text.replace("".join(old), "".join(new)) if new else None

    return watch


def test_a_critic_gets_its_samples_detached_and_the_generator_learns(advice, runner, tmp_path):
    assert advice(GAN)[1] == DETACHED_GAN
    assert repair(runner, tmp_path, PRELUDE + GAN)[1] == PRELUDE + DETACHED_GAN


def test_a_fault_inside_a_helper_comes_with_its_callers(advice):
    report, _ = advice("""
        def backward(loss):
            loss.backward()

        loss = mlp(3, 3)(torch.ones(3)).sum()
        backward(loss)
        backward(loss)
        """)
    first = PRELUDE.count("\n") + 6
    assert re.search(rf"spent .*, called from main.py:{first}\n.*used .*, called from main.py:{first + 1}\n", report)


@pytest.mark.parametrize("call", ["model.fit()", "for epoch in range(2):\n    model.fit()"])
def test_a_value_from_a_constructor_is_not_recomputed_by_building_the_model_again(call, advice):
    report, _ = advice(PENALISED + call)
    assert "SG202" in report and "+        model = " not in report, report


@pytest.mark.parametrize("is_initialisation", [True, False])
def test_a_write_to_a_weight_is_put_under_no_grad_only_if_it_cannot_be_part_of_the_loss(is_initialisation, advice):
    lines = ["weight[0] = -1e4", "opt = torch.optim.SGD([weight], 0.1)"][:: 1 if is_initialisation else -1]
    report, _ = advice("\n".join(["weight = nn.Parameter(torch.ones(3))", *lines]))
    assert "SG401" in report and ("no_grad" in report) == is_initialisation


def test_a_loss_that_another_optimizers_step_has_outdated_is_not_detached(advice):
    report, _ = advice("""
        actor, critic = mlp(3, 2), mlp(2, 1)
        actor_opt, critic_opt = sgd(actor), sgd(critic)
        for x in torch.randn(4, 5, 3):
            actor_loss = critic(actor(x)).mean()
            critic_opt.zero_grad()
            critic(x[:, :2]).square().mean().backward()
            critic_opt.step()
            actor_opt.zero_grad()
            actor_loss.backward()
            actor_opt.step()
        """)
    assert "SG202" in report and "detach" not in report, report


def test_a_value_whose_weights_have_yet_to_learn_is_not_detached(advice):
    report, _ = advice("""
        body, head = mlp(3, 3), mlp(3, 1)
        opt = sgd(body, head)
        code = body(torch.randn(5, 3))
        code.square().mean().backward()
        head(code).mean().backward()
        opt.step()
        """)
    assert "sum the losses" in report and "detach" not in report


def test_a_loss_that_is_differentiated_twice_is_neither_detached_nor_counted_twice(advice):
    _, patched = advice("""
        net = mlp(3, 1)
        opt = sgd(net)
        def descend(x):
            loss = net(x).square().mean()
            loss.backward()
            return loss, len(x)
        loss, size = descend(torch.randn(5, 3))
        loss.backward()
        opt.step()
        """)
    assert patched is None


def test_the_operand_that_holds_nan_is_the_one_that_is_cleaned(advice, capsys):
    _, patched = advice(NAN_LABELS)
    assert "self.each(y, labels.nan_to_num(0, 0, 0))" in patched
    assert len(printed(PRELUDE + patched, capsys)) == 4


def test_a_view_that_a_step_has_outdated_is_blamed_on_its_maker_and_the_step(advice):
    report, patched = advice("""
        net = nn.Linear(3, 1)
        opt = sgd(net)
        (row,) = net.weight.unbind()
        for _ in range(3):
            row.norm().backward()
            opt.step()
        """)
    assert re.findall(r"^   (\w+) .* by `(.+)`", report, re.MULTILINE) == [
        ("made", "net.weight.unbind()"),
        ("written", "opt.step()"),
        ("used", "row.norm()"),
    ]
    assert patched is None


def test_a_running_mean_is_named_where_it_is_updated(tmp_path):
    program = """\
net, mean = mlp(3, 3), torch.zeros(3)
opt = sgd(net)
for x in torch.randn(8, 5, 3):
    y = net(x)
    mean = 0.9 * mean + 0.1 * y.mean(0)
    opt.zero_grad()
    y.square().mean().backward()
    opt.step()
"""
    _, warnings, _, _ = in_a_fork(write(tmp_path, {"main.py": PRELUDE + program}), {}, "")
    assert f"SG861 main.py:{PRELUDE.count(chr(10)) + 5}:" in warnings
    assert "mean = (0.9 * mean + 0.1 * y.mean(0)).detach()" in warnings


def test_nan_in_the_data_is_traced_to_the_operation_that_made_it(tmp_path):
    program = """\
net = mlp(3, 3)
opt = sgd(net)
for x in torch.randn(4, 5, 3).relu():
    shares = x / x[:, :1]
    opt.zero_grad()
    net(shares.clamp(max=1)).square().mean().backward()
    opt.step()
"""
    _, warnings, _, _ = in_a_fork(write(tmp_path, {"main.py": PRELUDE + program}), {}, "")
    assert f"main.py:{PRELUDE.count(chr(10)) + 4}:14  `x / x[:, :1]`" in warnings


def test_data_is_not_zeroed_where_its_nan_reaches_the_loss(tmp_path):
    program = """\
net = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
opt = sgd(net)
for x in torch.from_numpy(np.full((4, 5, 3), np.nan, np.float32)):
    opt.zero_grad()
    (net(x) * x).sum().backward()
    opt.step()
"""
    _, warnings, _, _ = in_a_fork(write(tmp_path, {"main.py": PRELUDE + program}), {}, "")
    assert "its input holds NaN" in warnings and "nan_to_num" not in warnings
