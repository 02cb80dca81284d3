"""Importing this registers `allhands` as a backend of `torch.distributed`, for CPU tensors.

import allhands.torch

torch.distributed.init_process_group("allhands")
"""

import torch.distributed as _dist

from ._group import create as _create

__all__: list[str] = []

_dist.Backend.register_backend("allhands", _create, extended_api=True, devices=["cpu"])
