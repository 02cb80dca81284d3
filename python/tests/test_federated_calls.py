"""Calls whose arguments take another path in a federated group."""

import numpy as np
import pytest
from federated_support import job


@pytest.mark.parametrize("is_masked", [True, False])
def test_a_sum_into_out_leaves_the_array_alone(tmp_path, is_masked):
    def work(comm):
        values, out = np.arange(5.0) + comm.rank, np.full(5, np.nan)
        comm.all_reduce(values, out=out)
        return (values - comm.rank).tolist(), out.tolist()

    with job(tmp_path, is_masked=is_masked) as parties:
        assert parties.on_threads(work) == [([0, 1, 2, 3, 4], [3, 6, 9, 12, 15])] * 3
