"""The `allhands` backend of `torch.distributed`. Importing this registers it.

    import allhands.torch

    torch.distributed.init_process_group("allhands")

From PyTorch 2.14, a program that does not call `recover` needs no import.
"""

import torch as _torch
import torch.distributed as _dist

# First, as the rest may not even load on an older release.
from ._release import RELEASE as _RELEASE

# isort: split
from . import _creation, _external, _holding, _torch_2_13, _work
from ._compression import CompressionState, compress_hook
from ._recovery import admit, recover
from ._sharded_training import ShardedTraining
from ._stats import stats
from ._training import Training

__all__ = [
    "CompressionState",
    "ShardedTraining",
    "Training",
    "admit",
    "compress_hook",
    "recover",
    "stats",
]


def _register() -> None:
    """Our entry point in `torch.distributed.backends`."""
    # Parts of torch make their tensors on any GPU that a backend names. Unlike `is_available`,
    # counting the GPUs does not start CUDA, which would break it in forked children.
    devices = ["cpu", "cuda"] if _torch.cuda.device_count() else ["cpu"]
    _dist.Backend.register_backend(
        "allhands", _creation.create, extended_api=True, devices=devices
    )


_register()
_external.install()
_holding.install(_work.Finished)
if _RELEASE < (2, 14):
    _torch_2_13.install()
