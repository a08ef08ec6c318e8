"""How one value enters another is told by numbers, whatever operations spell it."""

import pytest
import torch

from safegrad.faults.stale_graph import linearity
from safegrad.probe.log.graph import Graph
from safegrad.probe.log.history import History, Operation

WEIGHT = torch.ones(4, 4, requires_grad=True)


def computed():
    return torch.randn(4, requires_grad=True).tanh()


def overwritten(old, new):
    bank = old.clone()
    bank[:2] = new[:2]
    return bank


LINKS = {
    "pooled": [
        lambda old, new: old + new,
        lambda old, new: torch.stack([old, new]).sum(0),
        lambda old, new: torch.addcmul(old, new, new),
        lambda old, new: torch.cat([old, new]),
        lambda old, new: torch.eye(4) @ old - new,
    ],
    "sliding": [lambda old, new: torch.cat([old, new])[-6:], overwritten],
    "linear": [lambda old, new: 0.9 * old + 0.1 * new, lambda old, new: old.lerp(new, 0.1), lambda old, new: old / 2],
    "recurrent": [lambda old, new: (old + new).tanh(), lambda old, new: WEIGHT @ old, lambda old, new: old * new],
}


@pytest.mark.parametrize(("link", "update"), [(link, update) for link in LINKS for update in LINKS[link]])
def test_the_link_from_old_state_to_new(link, update):
    old = computed()
    new = update(old, computed())
    linearity.note_forms([old, new])
    assert linearity.link(Graph([new]), new.grad_fn, old.grad_fn) == link


def products_in(loss):
    History().mark(loss.grad_fn, Operation("forward", ()))
    return len(list(linearity.products(Graph([loss]), [loss])))


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b: -(a * b).mean(),
        lambda a, b: torch.dot(a, b) / 4,
        lambda a, b: torch.einsum("i,i->", a, b),
        lambda a, b: (a[None] @ b[:, None]).sum(),
        lambda a, b: torch.minimum(a * b, torch.ones(4)).sum(),
    ],
)
def test_a_product_in_which_the_loss_is_linear_is_found(loss):
    assert products_in(loss(computed(), computed())) == 1


@pytest.mark.parametrize("loss", [lambda a, b: (a * b).square().sum(), lambda a, b: (a + b).sum()])
def test_a_product_inside_a_model_and_a_sum_are_not(loss):
    assert products_in(loss(computed(), computed())) == 0


def test_a_term_is_what_the_loss_has_a_constant_derivative_by():
    term, inner = computed().sum(), computed().sum()
    loss = (0.1 * term + inner.square()) / 2
    assert linearity.terms(Graph([loss]), [loss], {term.grad_fn, inner.grad_fn}) == {term.grad_fn}
