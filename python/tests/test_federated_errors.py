"""What the other parties learn when one party fails."""

import sys
from concurrent.futures import ThreadPoolExecutor

import allhands
import numpy as np
import pytest
from federated_support import job
from support import finish, raises, started

FAILING = {
    "in the block": "with allhands.join() as comm: comm.barrier(); int('Ada Lovelace')",
    "at exit": "comm = allhands.join(); comm.barrier(); int('Ada Lovelace')",
}


@pytest.mark.parametrize("where", FAILING)
def test_the_others_learn_only_the_class_of_an_uncaught_exception(tmp_path, where):
    command = sys.executable, "-c", f"import allhands\n{FAILING[where]}"
    with job(tmp_path, 2) as ours, started(*command, **ours.variables(1)) as failing:
        comm = allhands.join(**ours.settings(0))
        comm.barrier()
        with pytest.raises(allhands.AbortedError, match="rank 1 aborted: ValueError$"):
            comm.barrier()
        assert "Ada Lovelace" in finish(failing, 1)


def test_a_value_that_is_not_plain_is_its_senders_fault(tmp_path):
    def party(comm):
        with raises(allhands.InvalidInputError, [1], "only plain data"):
            comm.all_gather_value(np.float64(1) if comm.rank == 1 else 1.0)

    with job(tmp_path) as ours, ThreadPoolExecutor(3) as pool:
        list(pool.map(party, [allhands.join(**ours.settings(it)) for it in range(3)]))
