"""Times sums and a training step between two hosts that are network namespaces, beside Gloo.

Prints a Markdown table, and exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness.hosts import linked_hosts

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Link:
    gbit_per_second: int
    round_trip_ms: int
    loss: float
    #: For each work as `rank.py` names it, and each compression: the most of Gloo's time to take.
    targets: dict[str, dict[str, float]]

    def __str__(self) -> str:
        delay = f", {self.round_trip_ms} ms" if self.round_trip_ms else ""
        loss = f", {self.loss:.1%} loss" if self.loss else ""
        return f"{self.gbit_per_second} Gbit/s{delay}{loss}"


LINKS = {
    "long": Link(2, 60, 0, {"32 MiB": {"exact": 0.35}}),
    "lossy": Link(1, 60, 0.001, {"32 MiB": {"exact": 0.15}}),
    "short-lossy": Link(1, 2, 0.02, {"16 MiB": {"exact": 0.25}}),
    "slow": Link(
        1,
        0,
        0,
        {
            "16 MiB": {"exact": 1.02, "bf16": 0.55, "int8": 0.32, "int4": 0.20},
            "ResNet-18 step": {"int8": 0.65},
        },
    ),
}


def measure(link: Link, delay: str, rounds: int) -> dict[str, dict[str, list[float]]]:
    """For each work, the seconds of Gloo and of each compression in every round."""
    relay = [delay, str(link.round_trip_ms / 2), str(link.loss)]
    plan = json.dumps({work: [*targets] for work, targets in link.targets.items()})
    with ExitStack() as stack:
        hosts = stack.enter_context(
            linked_hosts(link.gbit_per_second, relay if link.round_trip_ms else ())
        )
        ranks = []
        for rank, host in enumerate(hosts):
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": "2",
                "MASTER_ADDR": hosts[0].ip,
                "MASTER_PORT": "29500",
                "GLOO_SOCKET_IFNAME": host.interface,
                "OMP_NUM_THREADS": "1",
                "TORCH_CPP_LOG_LEVEL": "ERROR",
                "PYTHONPATH": str(HERE.parent / "workers"),
            }
            command = [
                *host.enter,
                sys.executable,
                str(HERE / "rank.py"),
                plan,
                str(rounds),
            ]
            process = subprocess.Popen(
                command, env=os.environ | variables, stdout=subprocess.PIPE
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        output = ranks[0].communicate()[0]
        if ranks[0].returncode != 0 or ranks[1].wait() != 0:
            sys.exit("a rank has failed")
    times: dict[str, dict[str, list[float]]] = json.loads(output)
    return times


def main() -> None:
    parser = argparse.ArgumentParser("benches/compare/run links", description=__doc__)
    parser.add_argument("delay", help=argparse.SUPPRESS)
    parser.add_argument("--link", choices=LINKS, action="append", help="default: all")
    parser.add_argument(
        "--rounds", type=int, default=7, help="of which to take the median"
    )
    options = parser.parse_args()

    print(
        "| Link | Work | Gloo | allhands | Ratio | Target |\n|---|---|--:|--:|--:|--:|"
    )
    misses = 0
    for link in (LINKS[name] for name in options.link or LINKS):
        for work, times in measure(link, options.delay, options.rounds).items():
            gloo = statistics.median(times["gloo"])
            for compression, target in link.targets[work].items():
                ours = statistics.median(times[compression])
                misses += ours / gloo > target
                figures = (
                    f"{gloo * 1e3:,.0f} ms | {ours * 1e3:,.0f} ms | {ours / gloo:.2f}"
                )
                print(
                    f"| {link} | {work}, {compression} | {figures} | {target:.2f} |",
                    flush=True,
                )
    sys.exit(f"{misses} targets missed" if misses else 0)


if __name__ == "__main__":
    main()
