"""Seeded programs that combine torch's features, from the pieces in `cases/features.txt`.

A piece has a kind, a name, and the text for one or more slots. `$layer` stands for a piece of that kind, and
`<<a|b>>` for one of its choices. Each program prints all that watching must not change.
"""

import random
import re
import textwrap
from collections import defaultdict
from pathlib import Path

FRAME = """\
import collections, contextlib, copy, functools, gc, hashlib, inspect, io, os, pickle, signal, sys, time, warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import clip_grad_norm_, parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

# So that what is freed does not hang on when the collector happens to run.
gc.disable()
torch.manual_seed({seed})
asked, followed, block = collections.Counter(), [], contextlib.ExitStack()

def begin_watching():
    if "WATCH" in os.environ:
        import safegrad
        block.enter_context(safegrad.watch(trace={trace}))

def follow(name, thing):
    if isinstance(thing, torch.Tensor):
        followed.append((name, StorageWeakRef(thing.untyped_storage()).expired))
    else:
        followed.append((name, lambda reference=weakref.ref(thing): reference() is None))

def report():
    print("alive:", collections.Counter(name for name, is_freed in followed if not is_freed()))

{top}

def loss_at(step):
    with {context}:
        output = net(data[step]).float()
    follow("output", output)
    loss = (output - data[step]).square().mean()
{loss}
    report()
    return loss

def after(step):
    report()
    for event in events.get(step, ()):
        event()

{events}

with block:
    {before_setup}
    data = torch.randn(40, 6, 4)
    net = nn.Sequential(nn.Linear(4, 4), {layers}, nn.Linear(4, 4))
    net(data[0])
{setup}
    {after_setup}
    after(-1)
{loop}
if "WATCH" in os.environ:
    assert "safegrad" not in str(torch.overrides._get_current_function_mode_stack())
{end}
report()
print(sorted(asked.items()), torch.is_grad_enabled(), torch.rand(1).item())
print(hashlib.sha256(str([each.tolist() for each in net.state_dict().values()]).encode()).hexdigest())
"""
# These take a second or more, and so come up less often.
SLOW = {"export": 0.25, "exported": 0.1, "compiles": 0.25, "scripting": 0.4}
MOST_NESTED = 2
# Each forward pass changes its state, so in a checkpoint it is a true fault.
NOT_NESTED = ("spectral norm",)


def _pieces():
    """By kind and name: the text of each slot."""
    pieces = defaultdict(dict)
    for piece in Path(__file__).with_name("cases").joinpath("features.txt").read_text().split("=== ")[1:]:
        header, _, body = piece.partition("\n")
        kind, name = header.split(": ")
        first, *rest = re.split(r"^--- (\w+)\n", body, flags=re.MULTILINE)
        slots = dict(zip(rest[::2], rest[1::2], strict=True)) or {kind: first}
        pieces[kind][name] = {slot: text.strip() for slot, text in slots.items()}
    return pieces


PIECES = _pieces()


class Program:
    def __init__(self, seed, *wanted):
        """`wanted` names pieces that it must have."""
        self.random = random.Random(seed)
        self.wanted = set(wanted)
        self.names = []
        self.slots = defaultdict(list)
        self.steps = self.random.choice((2, 4, 12, 12, 16))
        loop = self._piece("loop")
        context = self._piece("context") if self.random.random() < 0.5 or self._wants("context") else None
        layers = [self._piece("layer") for _ in range(self.random.randint(1, 3))]
        while self._wants("layer"):
            layers.append(self._piece("layer"))
        for _ in range(max(self.random.randint(1, 4), len(self._wants("extra")))):
            self._piece("extra")
        begins = ["begin_watching()", "pass"]
        self.random.shuffle(begins)
        self.text = FRAME.format(
            seed=seed,
            trace=self.random.random() < 0.1,
            top=self._joined("top"),
            context=context or "contextlib.nullcontext()",
            loss=self._joined("loss", 1),
            events=self._events(),
            before_setup=begins[0],
            after_setup=begins[1],
            layers=", ".join(layers),
            setup=self._joined("setup", 1),
            loop=textwrap.indent(loop, "    "),
            end=self._joined("end"),
        )

    def _wants(self, kind):
        return sorted(self.wanted & PIECES[kind].keys() - set(self.names))

    def _piece(self, kind, depth=0):
        """The text of its own slot. The others are added to the program's."""
        pieces = PIECES[kind]
        names = [name for name in pieces if kind != "extra" or name not in self.names]
        if depth:
            names = [name for name in names if name not in NOT_NESTED]
        if depth >= MOST_NESTED:
            names = [name for name in names if "$" not in pieces[name][kind]]
        [name] = self._wants(kind)[:1] or self.random.choices(names, [SLOW.get(name, 1) for name in names])
        is_new = name not in self.names
        self.names.append(name)
        slots = {slot: self._filled(text, depth) for slot, text in pieces[name].items()}
        for slot in slots.keys() - {kind} if is_new else ():
            self.slots[slot].append(slots[slot])
        return slots.get(kind)

    def _filled(self, text, depth):
        text = re.sub(r"<<(.*?)>>", lambda match: self.random.choice(match[1].split("|")), text)
        text = text.replace("$steps", str(self.steps))
        return re.sub(r"\$(\w+)", lambda match: self._piece(match[1], depth + 1), text)

    def _joined(self, slot, depth=0):
        return textwrap.indent("\n\n".join(self.slots[slot]), "    " * depth)

    def _events(self):
        """Each comes before the loop, in a step that is traced, or after those."""
        lines = ["events = collections.defaultdict(list)"]
        for body in self.slots["event"]:
            step = self.random.choice((-1, 0, 0, 1, self.steps - 1))
            lines += [f"\n@events[{step}].append", "def event():", textwrap.indent(body, "    ")]
        return "\n".join(lines)
