"""Results that share a tensor's memory, or may: indexing, views, reshapes, casts and `detach`."""

from dataclasses import replace

from . import autograd
from .graph import AbstractTensor
from .machine import Machine
from .values import NUMBER, Stream, Value, is_number, members_of

KEEP_RANK = {"t", "transpose", "permute", "movedim", "narrow", "contiguous"}
KEEP_CONTIGUOUS = {"view", "view_as", "squeeze", "unsqueeze"}


def item(run: Machine, tensor: AbstractTensor, index: Value) -> AbstractTensor:
    parts = index if isinstance(index, tuple) else (index,)
    added_dimensions = 0
    for part in parts:
        if part is None:
            added_dimensions += 1
        elif _is_position(part):
            added_dimensions -= 1
        elif part is not ... and not isinstance(part, slice):
            return autograd.view_or_copy(run, tensor)  # Indexing by a tensor or a list copies.

    rank = None if tensor.rank is None else tensor.rank + added_dimensions
    return autograd.view(run, tensor, rank, tensor.dense and all(map(_is_position, parts)))


def pieces(run: Machine, tensor: AbstractTensor, drops_dimension: bool) -> Stream:
    """The results of `chunk`, `split`, `unbind` or iteration."""
    rank = tensor.rank or None  # A scalar has no pieces.
    if rank and drops_dimension:
        rank -= 1
    template = autograd.view(run, tensor, rank)
    if template.base:
        template.siblings = template.made, tensor.mentions[-1:]
    return Stream(lambda _: replace(template), tensor)


def detached(run: Machine, tensor: AbstractTensor) -> AbstractTensor:
    autograd.note_cut(run, tensor)
    alias = AbstractTensor(tensor.storage, run.here(), rank=tensor.rank, dense=tensor.dense)
    alias.inference = tensor.inference
    if tensor.expanded:
        alias.expanded = True
        alias.made = tensor.made  # A finding points at the `expand`.
    return alias


def cast(run: Machine, tensor: AbstractTensor, arguments: tuple[Value, ...]) -> AbstractTensor | None:
    """None if it takes the type of a tensor that may hold integers."""
    if any(isinstance(other, AbstractTensor) and not other.requires_grad for other in arguments):
        return None
    result = autograd.view_or_copy(run, tensor, tensor.rank)
    result.dense = tensor.dense
    return result


def viewed(run: Machine, tensor: AbstractTensor, name: str, arguments: tuple[Value, ...]) -> AbstractTensor:
    rank = _rank_after(tensor, name, arguments)
    result = autograd.view(run, tensor, rank, tensor.dense and name in KEEP_CONTIGUOUS)
    if name == "expand" and rank is not None and tensor.rank is not None:
        # The tensor's own sizes are unknown, so only a new dimension is sure to repeat elements.
        sizes = members_of(arguments[0]) or arguments
        added = sizes[: max(rank - tensor.rank, 0)]
        result.expanded = any(type(size) is int and size > 1 for size in added)
    return result


def reshaped(run: Machine, tensor: AbstractTensor, name: str, arguments: tuple[Value, ...]) -> AbstractTensor:
    rank = _rank_after(tensor, name, arguments)
    if tensor.dense and name.startswith("reshape"):
        result = autograd.view(run, tensor, rank)
    else:
        result = autograd.view_or_copy(run, tensor, rank)
    result.dense = tensor.dense or (name == "contiguous" and not arguments)
    return result


def rank_of_size(arguments: tuple[Value, ...]) -> int | None:
    """A size is given as several numbers, or as one sequence of them."""
    if arguments and all(map(is_number, arguments)):
        return len(arguments)
    if len(arguments) != 1:
        return None
    sizes = members_of(arguments[0])
    return None if sizes is None else len(sizes)


def _rank_after(tensor: AbstractTensor, name: str, arguments: tuple[Value, ...]) -> int | None:
    if name in ("view", "reshape", "expand"):
        return rank_of_size(arguments)
    if tensor.rank is not None and name == "unsqueeze":
        return tensor.rank + 1
    return tensor.rank if name in KEEP_RANK else None


def _is_position(index: Value) -> bool:
    return index is NUMBER or type(index) is int
