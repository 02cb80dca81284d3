"""The installed release of PyTorch. Importing this module fails if that release is too old."""

import torch

# A nightly build counts as the release that it leads to.
RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])

if RELEASE < (2, 13):
    raise ImportError(
        f"allhands needs PyTorch 2.13 or later, but this is {torch.__version__}; "
        "run `pip install --upgrade torch`"
    )
