"""Sharded weights, other tensor subclasses and sparse tensors are observed, repaired and compared."""

import sys
import textwrap

import pytest
from harness import ALTERNATIVES, PRELUDE, judge_of, printed, repair, write
from surface import cli

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
RANKS = """\
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
"""
FSDP = """\
net = nn.Sequential(nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 80))
for part in (net[0], net[2], net):
    fully_shard(part, mesh=mesh)
opt, state = sgd(net), torch.zeros(3, 80)
torch.manual_seed(dist.get_rank())
for x in torch.randn(4, 3, 80):
"""
STEP = "    opt.zero_grad()\n    loss.backward()\n    opt.step()\n"
SHARDED = {
    "FSDP2, a write": f"{FSDP}    h = net(x).tanh()\n    <<h *= 2|h = h * 2>>\n    loss = h.square().mean()\n",
    "FSDP2, carried state": f"{FSDP}    state = net(x + state<<|.detach()>>)\n    loss = state.square().mean()\n",
    "DTensor, a silent write": """\
w = nn.Parameter(distribute_tensor(torch.randn(200, 80), mesh, [Shard(0)]))
opt = torch.optim.SGD([w], 0.1)
for _ in range(4):
    h = w.tanh()
    <<h.data.mul_(2)|h = h * 2>>
    loss = h.square().mean().full_tensor()
""",
    "tensor parallel": """\
net = parallelize_module(mlp(3, 3), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
opt = sgd(net)
for x in torch.randn(4, 5, 3):
    h = net(x).tanh()
    <<h *= 2|h = h * 2>>
    loss = h.square().mean()
""",
}
WRAPPER = """\
from torch.utils._pytree import tree_map_only
class Boxed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    def __new__(cls, inner):
        box = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        box.inner = inner
        return box
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        inner_args, inner_kwargs = tree_map_only(cls, lambda box: box.inner, (args, kwargs or {}))
        result = function(*inner_args, **inner_kwargs)
        return args[0] if function._schema.is_mutable else tree_map_only(torch.Tensor, cls, result)
"""
KINDS = {
    "a wrapper subclass": f"""{WRAPPER}w = Boxed(torch.randn(90, 90)).requires_grad_()
opt = torch.optim.SGD([w], 0.1)
for _ in range(4):
    h = w.tanh()
    <<h *= 2|h = h * 2>>
    loss = h.square().sum()
{STEP}print(w.inner.sum().item())
""",
    "a subclass with __torch_function__": f"""\
class Tagged(torch.Tensor):
    pass
net = mlp(3, 3)
opt = sgd(net)
for x in torch.randn(4, 5, 3):
    h = net(x.as_subclass(Tagged)).tanh()
    <<h *= 2|h = h * 2>>
    loss = h.square().mean()
{STEP}show(net)
""",
    "sparse gradients": f"""\
net = nn.Embedding(50, 3, sparse=True)
opt = torch.optim.SparseAdam(net.parameters())
for tokens in torch.randint(50, (4, 9)):
    h = net(tokens).tanh()
    <<h *= 2|h = h * 2>>
    loss = h.square().mean()
{STEP}show(net)
""",
    **{
        f"a {layout} matrix that is overwritten": f"""\
net = mlp(3, 3)
opt = sgd(net)
links = (torch.rand(100, 100) * torch.eye(100).roll(1, 0)).to_sparse(layout=torch.{layout})
for x in torch.randn(4, 100, 3):
    loss = torch.sparse.mm(links<<|.clone()>>, net(x)).square().mean()
    links.mul_(0.9)
{STEP}show(net)
"""
        for layout in ("sparse_coo", "sparse_csr")
    },
}


def both_sides(text):
    return [PRELUDE + ALTERNATIVES.sub(side, text) for side in (r"\1", r"\2")]


def scaled(text):
    return text.replace("loss.backward()", "(loss * 1.01).backward()")


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", KINDS)
def test_a_fault_is_repaired(name, runner, tmp_path, capsys):
    written, meant = both_sides(KINDS[name])
    result, patched = repair(runner, tmp_path, written)
    assert result.status == "verified", result
    assert printed(patched, capsys) == pytest.approx(printed(meant, capsys), rel=1e-5)
    assert repair(runner, tmp_path, meant)[0].status == "clean"
    assert judge_of(runner, tmp_path, written)(scaled(meant)).status == "refuted"


# Other cases have FSDP2 too, and a write to a sharded tensor.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.outcomes if name == "FSDP2, a write" else ()) for name in SHARDED]
)
def test_under_torchrun_with_two_ranks(name, runner, tmp_path):
    def safegrad(*arguments):
        return cli(*arguments, "--", *TORCHRUN, "--nproc-per-node=2", "main.py", cwd=tmp_path / "ours", runner=runner)

    written, meant = both_sides(f"{RANKS}{SHARDED[name]}{STEP}dist.destroy_process_group()\n")
    wrong_on_one_rank = meant.replace("loss.backward()", "(loss * (1 + dist.get_rank() / 50)).backward()")
    write(tmp_path, {"ours/main.py": written, "wrong/main.py": wrong_on_one_rank})
    assert "\nrefuted on cpu" in safegrad("verify", ".", "../wrong").stdout
    fixed = safegrad("fix", ".")
    assert "\nverified on cpu" in fixed.stdout, fixed.stdout
    assert "no fault in 4 steps" in safegrad("fix", ".").stdout


def test_a_replay_through_freed_weights_is_explained_and_not_patched(runner, tmp_path):
    twice = f"    loss = net(x).square().mean()\n    for _ in range(2):\n{textwrap.indent(STEP, '    ')}"
    written = f"{PRELUDE}{RANKS}{FSDP}{twice}dist.destroy_process_group()\n"
    write(tmp_path, {"main.py": written})
    arguments = ("fix", ".", "--prefer", "replay", "--", *TORCHRUN, "--nproc-per-node=2", "main.py")
    output = cli(*arguments, cwd=tmp_path, runner=runner).stdout
    assert "cannot be redone" in output, output
    assert (tmp_path / "main.py").read_text() == written


FLAT = """\
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
net = FullyShardedDataParallel(mlp(3, 1), device_id=torch.device("cpu"), use_orig_params=True)
opt = sgd(net)
for x in torch.randn(4, 5, 3):
    opt.zero_grad()
    net(x).square().mean().backward()
    opt.step()
"""


def test_a_flat_parameter_is_trained_through_its_views(runner, tmp_path):
    result, _ = repair(runner, tmp_path, PRELUDE + FLAT)
    assert (result.status, result.details) == ("clean", ())
