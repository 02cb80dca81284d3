"""The `allhands` backend of `torch.distributed`. Importing this registers it.

    import allhands.torch

    torch.distributed.init_process_group("allhands")

From PyTorch 2.14, a program that does not call `recover` needs no import.
"""

import torch.distributed as _dist

# First, as the rest may not even load on an older release.
from ._release import RELEASE as _RELEASE

# isort: split
from . import _creation, _external, _torch_2_13
from ._compression import CompressionState, compress_hook
from ._recovery import admit, recover

__all__ = ["CompressionState", "admit", "compress_hook", "recover"]


def _register() -> None:
    """Our entry point in `torch.distributed.backends`."""
    _dist.Backend.register_backend(
        "allhands", _creation.create, extended_api=True, devices=["cpu", "cuda"]
    )


_register()
_external.install()
if _RELEASE < (2, 14):
    _torch_2_13.install()
