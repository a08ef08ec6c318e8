"""State is taken to carry over from step to step only where the data can be a stream."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from safegrad.probe.protocol import live_plan
from safegrad.probe.session import Session

STEPS = 6
DATA = torch.randn(4 * STEPS, 3, generator=torch.Generator().manual_seed(0))
STARTS = range(0, len(DATA), 4)
AT_RANDOM = "the batches are drawn at random"


def shuffled(items):
    random.seed(0)
    random.shuffle(items)
    return items


def draws(*size):
    return np.random.default_rng(0).integers(len(DATA) - 4, size=size)


BATCHES = {
    "slices": (lambda: (DATA[start : start + 4] for start in STARTS), None),
    "two epochs": (lambda: (DATA[start : start + 4] for start in [*STARTS, *STARTS]), None),
    "a loader": (lambda: DataLoader(DATA, batch_size=4), None),
    "ranges": (lambda: (DATA[torch.arange(start, start + 4)] for start in STARTS), None),
    "a mask": (lambda: (batch[:, torch.tensor([True, False, True, True])] for batch in torch.randn(6, 4, 4)), None),
    "a shuffling loader": (lambda: DataLoader(DATA, batch_size=4, shuffle=True), AT_RANDOM),
    "rows that torch draws": (lambda: (DATA[rows] for rows in torch.randint(len(DATA), (STEPS, 4))), AT_RANDOM),
    "rows that numpy draws": (lambda: (DATA[rows] for rows in draws(STEPS, 4)), AT_RANDOM),
    "a list of rows": (lambda: (DATA[rows] for rows in draws(STEPS, 4).tolist()), AT_RANDOM),
    "random slices": (lambda: (DATA[start : start + 4] for start in draws(STEPS).tolist()), AT_RANDOM),
    "a shuffled list": (lambda: shuffled(list(DATA.split(4))), AT_RANDOM),
    "one batch": (lambda: [DATA[:4]] * STEPS, "each step has the same data"),
}


def train(batches):
    torch.manual_seed(0)
    cell = torch.nn.RNNCell(3, 2)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    state = torch.zeros(4, 2)
    for batch in batches():
        state = cell(batch, state)
        optimizer.zero_grad()
        state.square().mean().backward()
        optimizer.step()


def doubts_of(batches, folder):
    plan = {**live_plan(), "folder": str(folder), "interventions": ["snapshot", "retain", "cut"]}
    session = Session(plan, lambda: None)
    session.start()
    try:
        train(batches)
    finally:
        record = session.stop()
    return {doubt["reason"].partition(",")[0] for doubt in record["doubts"]}


@pytest.mark.parametrize("name", BATCHES)
def test_the_order_of_the_batches(name, tmp_path):
    batches, doubt = BATCHES[name]
    # At each backward the probe searches its callers' variables for tensors, and pytest's are vast.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(doubts_of, batches, tmp_path).result()
    assert found == ({doubt} if doubt else set())
