"""Moves every backward onto a thread of autograd's own, where a GPU has it.

The engine gives a backward to its thread pool once sixty others are nested around it. So each real one is started
from the bottom of such a stack.
"""

import threading

import torch
from torch.autograd import Variable

ENGINE = Variable._execution_engine
pooled = threading.local()


def in_the_pool(work):
    home = threading.get_ident()
    returned, raised = [], []

    def nest(*_):
        if threading.get_ident() != home:
            pooled.is_busy = True
            try:
                returned.append(work())
            except BaseException as error:
                raised.append(error)
            pooled.is_busy = False
            return
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            trigger = torch.zeros((), requires_grad=True)
            trigger.register_hook(nest)
            seed = torch.ones(())
        ENGINE.run_backward((trigger,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)

    nest()
    # `nest` refers to itself, and would keep the graph alive until the next collection.
    work = None
    if raised:
        raise raised.pop()
    return returned.pop()


class PooledEngine:
    def __getattr__(self, name):
        return getattr(ENGINE, name)

    def run_backward(self, *arguments, **options):
        if getattr(pooled, "is_busy", False):
            return ENGINE.run_backward(*arguments, **options)
        return in_the_pool(lambda: ENGINE.run_backward(*arguments, **options))


Variable._execution_engine = PooledEngine()
