"""The interpreter's Python against the real one: it takes the branch that a run takes."""

import pytest
from unit.test_static import codes

PRELUDE = """\
import copy, dataclasses, itertools, torch
from torch import nn

class Base:
    size = 1
    def __init__(self, n=2): self.n = n
    def name(self): return "base"
    @property
    def double(self): return 2 * self.n
    @staticmethod
    def three(): return 3
    @classmethod
    def make(cls): return cls(7)
class Left(Base):
    def name(self): return "left " + super().name()
class Right(Base):
    def name(self): return "right " + super(Right, self).name()
    def __len__(self): return 5
    def __getitem__(self, index): return index + 1
    def __call__(self, a, *more, b=1, **named): return a + len(more) + b + named["c"]
class Both(Left, Right): pass

@dataclasses.dataclass
class Config:
    rate: float
    depth: int = 3
    def __post_init__(self): self.depth += 1

def counter():
    n = 0
    def bump():
        nonlocal n
        n += 1
        return n
    return bump

def first_above(numbers, floor):
    for n in numbers:
        if n <= floor: continue
        break
    else:
        return -1
    try:
        return n
    finally:
        numbers.clear()

items, table = [1, 2, 3], {"a": 1, "b": 2}
net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.ModuleDict({"head": nn.Linear(2, 1, bias=False)}))
"""
PROGRAMS = [
    "Both().name()",
    "Both.make().double + Both().three() + Both.size",
    "len(Right()) + Right()[1] + Right()(1, *items, **{'c': 5})",
    "Base.size = 4; Left().size",
    "isinstance(Both(), Right) + isinstance(Left(), (Right, tuple)) + isinstance(net[0], nn.Linear)",
    "x = Base(); setattr(x, 'm', 4); getattr(x, 'm') + getattr(x, 'other', 10) + hasattr(x, 'n')",
    "Config(0.5).depth + Config(depth=1, rate=2).rate",
    "bump = counter(); bump(); bump() + counter()()",
    "first_above(items, 1) + len(items) + first_above([1], 1)",
    "alias = items; alias += [4]; items.insert(0, 9); items.pop() + items[0] + len(items[1:] + items * 2)",
    "other = items.copy(); other.extend((4, 5)); del items[0]; len(other) * items[0]",
    "head, *middle, last = [0, *items]; head + last + len(middle)",
    "table.update({'c': 3}); table.pop('a') + table.get('a', 10) + sum(table.values()) + ('c' in table)",
    "other = {**table, 'a': 5}; table.clear(); sum(v for _, v in other.items()) + len(table)",
    "other = copy.deepcopy({'k': items}); items[0] = 9; other['k'][0]",
    "{k: v * 2 for k, v in table.items() if v > 1}['b']",
    "sum(i * n for i, n in enumerate(reversed(items), 1))",
    "pairs = zip(items, range(9)); len(list(pairs)) + len(list(pairs))",
    "len(list(itertools.product(items, range(2)))) + len(list(itertools.chain(items, table)))",
    "(0 or None or 3) + (2 and 4) + (1 < 2 <= 2) + (not items) + (2 in items) + -7 // 2 + 7 % 3",
    "f'{items[0]}.weight'.startswith('1.') and (n := max(2, 3)) + n",
    "n = 0\nwhile n < 3: n += 1\nn",
    "[name for name, _ in net.named_parameters()][-1]",
    "net[0].__class__.__name__.find('near') + len(Both().__class__.__name__)",
    "weights = net.parameters(); len(next(weights).shape) + 10 * len(list(weights))",
    "len(list(net.modules())) * len(list(net.children())) + len(net[:2])",
    "net.register_buffer('mean', torch.ones(2)); len(list(net.buffers()))",
    "seen = []; net.eval().apply(seen.append); len(seen) + net[2]['head'].training",
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_value(program):
    setup, _, expression = program.replace("; ", "\n").rpartition("\n")
    start, scope = f"{PRELUDE}{setup}\nresult = {expression}\n", {"__name__": __name__}
    exec(start, scope)
    assert codes(f"{start}if result == {scope['result']!r}:\n    torch.ones(()).backward()\n") == {"SG501"}
