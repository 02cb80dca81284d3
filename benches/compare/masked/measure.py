"""Times the average of a million floats: masked, in the clear, and by Flower's SecAgg+.

Prints a Markdown table, and exits with 1 if a target is missed.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import flower

RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", "target")) / "release"
LENGTH = 1_000_000
CALLS = 40
#: The most processor time that we may take, as a share of Flower's.
SHARE_OF_FLOWER = 1 / 3
#: With 3 parties, how many times as long as our average in the clear a masked one may take.
TIMES_CLEAR = 3


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def ours(parties: int, trusts: bool) -> tuple[float, float]:
    """The time of one average, and its processor time in the hub and in all parties together.

    The processor time includes starting the processes and agreeing on keys.
    """
    before, pipe = children_seconds(), subprocess.PIPE
    command = [str(RELEASE / "allhands"), "hub", f"-n{parties}", "--listen=127.0.0.1:0"]
    with subprocess.Popen(
        command, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    ) as hub:
        try:
            assert hub.stdout
            settings = os.environ | {
                "FEDERATED_SERVER_ADDRESS": hub.stdout.readline().split()[-1],
                "FEDERATED_WORLD_SIZE": str(parties),
                "FEDERATED_TRUST_SERVER": str(int(trusts)),
            }
            command = [str(RELEASE / "examples/masked_timer"), str(LENGTH), str(CALLS)]
            processes = [
                subprocess.Popen(
                    command, stdout=pipe, env=settings | {"FEDERATED_RANK": str(rank)}
                )
                for rank in range(parties)
            ]
            seconds = max(float(it.communicate()[0]) for it in processes)
            assert all(it.returncode == 0 for it in processes)
        finally:
            hub.terminate()
    return seconds, (children_seconds() - before) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser("benches/compare/run masked", description=__doc__)
    parser.add_argument(
        "--repeats", type=int, default=5, help="runs of which to take the median"
    )
    repeats = parser.parse_args().repeats

    print(
        "| Parties | Processor time: SecAgg+ | Masked | Time: in the clear | Masked |"
    )
    print("|--:|--:|--:|--:|--:|")
    missed = []
    for parties in (3, 10):
        # The three take turns, so that a noisy minute slows all alike.
        runs = [
            (
                flower.processor_seconds(parties, LENGTH),
                ours(parties, True)[0],
                *ours(parties, False),
            )
            for _ in range(repeats)
        ]
        theirs, clear, masked, processor = (
            1e3 * statistics.median(it) for it in zip(*runs)
        )
        share, times = processor / theirs, masked / clear
        print(
            f"| {parties} | {theirs:.0f} ms | {processor:.0f} ms ({share:.2f}) "
            f"| {clear:.1f} ms | {masked:.1f} ms ({times:.1f}) |"
        )
        if share > SHARE_OF_FLOWER:
            missed.append(
                f"{parties} parties take {share:.2f} of Flower's processor time"
            )
        if parties == 3 and times > TIMES_CLEAR:
            missed.append(
                f"{parties} parties take {times:.1f} times as long as in the clear"
            )
    if missed:
        sys.exit("\n".join(["Targets missed:", *missed]))


if __name__ == "__main__":
    main()
