"""Fine-tunes a pretrained language model through a kill and a restart, and compares it with one process.

    python python/suites/language_model.py [--model NAME] [METHOD...]

Each job has 3 ranks, and runs once undisturbed and once with rank 0 killed in a backward pass. The one
process uses plain PyTorch on whole batches. The exit status is 1 if a job's losses or weights are not
that process's.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

# How far each method's losses may be from those of one process.
TOLERANCES = {"ddp": 1e-4, "zero": 1e-4, "fsdp2": 1e-4, "int8": 0.02}
# How far an exact method's weights may be from that process's, as a fraction of how far those have moved.
WEIGHT_TOLERANCE = 1e-3
RANK = [sys.executable, str(Path(__file__).with_name("language_model_rank.py"))]
LAUNCHER = [
    sys.executable,
    "-m",
    "allhands",
    "run",
    "-n3",
    "--min-ranks=2",
    "--restarts=1",
]


@cache
def outcome(model: str, method: str, fault: str = "none") -> Any:
    launcher = [] if method == "alone" else [*LAUNCHER, "--"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*launcher, *RANK, model, method, fault, folder], check=True)
        return torch.load(Path(folder, "outcome.pt"))


def is_right(model: str, method: str, fault: str) -> bool:
    expected, ours = outcome(model, "alone"), outcome.__wrapped__(model, method, fault)
    assert ours["sizes"] == ([3, 2, 3] if fault == "kill" else [3]), ours["sizes"]
    gap = max(
        abs(a - b) for a, b in zip(ours["losses"], expected["losses"], strict=True)
    )
    distance = torch.dist(ours["weights"], expected["weights"]) / expected["moved"]
    print(f"{method} with fault {fault}:", *(f"{it:.6f}" for it in ours["losses"]))
    print(
        f"  the losses differ by {gap:.1e} at most, and the weights by {distance:.1e}"
    )
    print("  seconds from the kill to the next group:", ours["held_up"], flush=True)
    has_weights = method == "int8" or distance <= WEIGHT_TOLERANCE
    return bool(gap <= TOLERANCES[method] and has_weights)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("methods", nargs="*", help=f"any of {', '.join(TOLERANCES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - TOLERANCES.keys():
        parser.error(f"there is no method {min(unknown)}")
    methods = arguments.methods or TOLERANCES
    verdicts = [
        is_right(arguments.model, it, fault)
        for it in methods
        for fault in ("none", "kill")
    ]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
