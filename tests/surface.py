"""Small faulty programs, and ways to drive the command line on them."""

import contextlib
import gc
import io
import json
import os
import signal
import subprocess
import sys

import pytest

from safegrad.cli.app import main
from safegrad.repair.programs.examine import allowances, horizon

FAULTY = """\
import torch

w = torch.ones(3, requires_grad=True)
x = torch.arange(3.0)
loss = (w * x).sum()
x.add_(1)
loss.backward()
"""
MENDED = FAULTY.replace("w * x", "w * x.clone()")
# Its cure, a detach, can change gradients.
CARRYING = """\
import torch

net = torch.nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
h = torch.ones(3)
for _ in range(5):
    h = net(h + torch.randn(3)).tanh()
    opt.zero_grad()
    h.sum().backward()
    opt.step()
"""
TWO_FAULTS = """\
import torch

w = torch.ones(3, requires_grad=True)
a, b = torch.arange(3.0), torch.ones(3)
first = (w * a).sum()
a.add_(1)
second = (w * b).sum()
b.add_(1)
(first + second).backward()
"""
# The actor can be trained against the critic's old weights or its new ones.
CHOICE = """\
import torch

actor, critic = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)
actor_opt = torch.optim.SGD(actor.parameters(), lr=0.1)
critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)
for x in torch.randn(5, 4, 3):
    actor_loss = -critic(actor(x)).mean()
    critic_loss = (critic(x) - 1).square().mean()
    critic_opt.zero_grad()
    critic_loss.backward()
    critic_opt.step()
    actor_opt.zero_grad()
    actor_loss.backward()
    actor_opt.step()
"""
# The old log-probabilities may be constants, or be meant to be recomputed.
TWO_READINGS = """\
import torch

policy = torch.nn.Linear(3, 2)
opt, x = torch.optim.SGD(policy.parameters(), lr=0.1), torch.randn(8, 3)
old = policy(x).log_softmax(1)
for _ in range(4):
    opt.zero_grad()
    (-(policy(x).log_softmax(1) - old).exp() * x[:, :2]).mean().backward()
    opt.step()
"""


def cli(*arguments, cwd, runner=None):
    """`safegrad` in this process. With the session's runner, a command that runs programs need not import torch."""
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8") for _ in range(2)]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.chdir(cwd)
        patch.setattr(sys, "argv", ["safegrad", *map(str, arguments)])
        for module, name, value in [(sys, "stdout", streams[0]), (sys, "stderr", streams[1])]:
            patch.setattr(module, name, value)
        for module, name in [(gc, "set_threshold"), (gc, "freeze"), (signal, "signal")]:
            patch.setattr(module, name, lambda *_: None)
        if runner:
            share(runner, patch)
        main()
    out, err = (stream.detach().getvalue().decode(errors="surrogateescape") for stream in streams)
    # With `--verbose`, the program's own traceback is shown.
    crash = "safegrad itself failed" if "--verbose" in arguments else "Traceback"
    assert crash not in err, err
    return subprocess.CompletedProcess(arguments, ended.value.code, out, err)


def share(runner, patch):
    def start_runner(on_disk, settings):
        patch.setattr(runner, "on_disk", on_disk)
        patch.setattr(runner, "horizon", horizon(settings))
        patch.setattr(runner, "allowances", allowances(settings))
        patch.setattr(runner, "is_by_value", False)
        return contextlib.nullcontext(runner)

    for module in ("fix", "verify", "mapping.running", "comparing.programs"):
        patch.setattr(f"safegrad.repair.{module}.start_runner", start_runner)


def findings(*arguments, cwd):
    """The file and code of each finding of `check`."""
    done = cli("check", "--output-format", "json", *arguments, cwd=cwd)
    assert done.returncode in (0, 1), done.stderr
    return [(os.path.relpath(found["filename"], cwd), found["code"]) for found in json.loads(done.stdout)]


def git(*arguments, cwd, **options):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *identity, *arguments], cwd=cwd, env=environment, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


def commit_all(folder):
    git("init", "--quiet", cwd=folder)
    git("add", "--all", cwd=folder)
    git("commit", "--quiet", "--message", "Start", cwd=folder)
    return git("rev-parse", "HEAD", cwd=folder)


def git_apply(diff, folder):
    git("apply", cwd=folder, input=diff if isinstance(diff, bytes) else diff.encode(errors="surrogateescape"))
