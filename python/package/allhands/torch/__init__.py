"""The `allhands` backend of `torch.distributed`. Importing this registers it.

    import allhands.torch

    torch.distributed.init_process_group("allhands")

From PyTorch 2.14, a program that does not call `recover` needs no import.
"""

import torch as _torch

if _torch.__version__ < (2, 13):
    raise ImportError(
        f"allhands needs PyTorch 2.13 or later, but this is {_torch.__version__}; "
        "run `pip install --upgrade torch`"
    )

from . import _creation, _external, _torch_2_13
from ._recovery import admit, recover

__all__ = ["admit", "recover"]


def _register() -> None:
    """Our entry point in `torch.distributed.backends`."""
    _torch.distributed.Backend.register_backend(
        "allhands", _creation.create, extended_api=True, devices=["cpu", "cuda"]
    )


_register()
_external.install()
if _torch.__version__ < (2, 14):
    _torch_2_13.install()
