"""Programs for mpi4py in `ported/before`, and their ports in `ported/after`."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, run

FOLDER = Path(__file__).parent / "ported"


def heat_of_the_whole_plate():
    plate = np.zeros((14, 10_000))
    plate[0] = 100
    for _ in range(50):
        around = [np.roll(plate, by, axis) for by in (1, -1) for axis in (0, 1)]
        plate[1:-1, 1:-1] = np.mean(around, axis=0)[1:-1, 1:-1]
    return plate[1:-1].sum()


ANSWERS = {
    "manager_and_workers": "20 tasks, longest (261, 6171)",
    "halo_exchange": f"heat {heat_of_the_whole_plate():.2f}",
    "matrix_vector": f"eigenvalue {1 / (2 * math.sin(math.pi / 50)) ** 2:.6f}",
    "pi": f"pi {math.pi:.9f}",
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_port_has_the_same_lines_and_the_right_answer(name):
    before, after = (FOLDER / it / f"{name}.py" for it in ("before", "after"))

    def indents(program):
        lines = program.read_text().splitlines()
        return [len(line) - len(line.lstrip()) for line in lines]

    assert indents(before) == indents(after)
    output = run(*COMMAND, "run", "-n", 3, "--", sys.executable, after)
    assert output.splitlines() == [f"[0] {ANSWERS[name]}"]


@pytest.mark.parametrize("name", ANSWERS)
def test_its_original_has_the_same_answer(name):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        pytest.skip("needs `pip install mpi4py mpich`")
    output = run(mpiexec, "-n", 3, sys.executable, FOLDER / "before" / f"{name}.py")
    assert ANSWERS[name] in output.splitlines()
