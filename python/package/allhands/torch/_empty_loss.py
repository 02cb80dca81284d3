"""Keeps the loss of a micro-batch in which nothing counts from spoiling the gradients.

The mean of nothing is often 0 / 0, whose gradients are NaN even at a weight of 0. But the backward pass must
still be made, since it starts the collectives of DDP and FSDP.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def zero_gradients(loss: torch.Tensor) -> Iterator[None]:
    """In this block, each node of the loss's graph gets zeros in place of its gradients."""
    nodes, seen = [loss.grad_fn], set()
    # The nodes of the parameters outlive the graph, so the hooks must be removed.
    with ExitStack() as hooks:
        while nodes:
            if (node := nodes.pop()) and node not in seen:
                seen.add(node)
                hooks.enter_context(node.register_prehook(_zeros))
                nodes += (it for it, _ in node.next_functions)
        yield


def _zeros(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(it if it is None else torch.zeros_like(it) for it in gradients)
