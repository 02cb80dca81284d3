"""Fine-tunes a pretrained language model on Gloo and on allhands, and compares the losses.

    python python/suites/language_model.py [--model NAME] [METHOD...]

Each job has 3 ranks. On allhands, rank 0 is killed in a backward pass. The other two go on from a
checkpoint, and later admit the restarted rank. The exit status is 1 if a loss is not Gloo's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

# How far each method's losses may be from Gloo's. Compressed DDP is compared with exact DDP.
TOLERANCES = {"ddp": 1e-4, "zero": 1e-4, "fsdp2": 1e-4, "int8": 0.02}
RANK = Path(__file__).with_name("language_model_rank.py")
# Each step, with the size of the group that makes it.
ON_GLOO = [(0, 3), (1, 3), (2, 3), (3, 3), (4, 3), (5, 3)]
ACROSS_THE_KILL = [(0, 3), (1, 3), (2, 2), (3, 2), (4, 3), (5, 3)]


@cache
def losses(backend: str, method: str, model: str) -> list[float]:
    launcher = [sys.executable, "-m", "allhands", "run", "-n", "3"]
    if backend == "allhands":
        launcher += ["--min-ranks", "2", "--restarts", "1"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*launcher, "--", sys.executable, RANK, backend, method, model, folder],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            check=True,
        )
        steps = [*map(json.loads, Path(folder, "losses").read_text().splitlines())]
    made = [(step, size) for step, size, _ in steps]
    assert made == (ON_GLOO if backend == "gloo" else ACROSS_THE_KILL), made
    return [loss for _, _, loss in steps]


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("methods", nargs="*", help=f"any of {', '.join(TOLERANCES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - TOLERANCES.keys():
        parser.error(f"there is no method {min(unknown)}")
    has_failed = False
    for method in arguments.methods or TOLERANCES:
        exact = "ddp" if method == "int8" else method
        gloos = losses("gloo", exact, arguments.model)
        ours = losses("allhands", method, arguments.model)
        gaps = [abs(a - b) for a, b in zip(ours, gloos, strict=True)]
        has_failed |= not all(it <= TOLERANCES[method] for it in gaps)
        print(f"{exact} on Gloo:", *(f"{it:.6f}" for it in gloos))
        print(f"{method} on allhands:", *(f"{it:.6f}" for it in ours))
        print(f"{method}: the losses differ by {max(gaps):.1e} at most", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
