"""Fits a linear model to data that stays on Dask's workers: `python dask_group.py`.

Dask places the tasks, and allhands does the talking between them.
"""

import secrets

import allhands
import numpy as np
from distributed import Client
from numpy.typing import NDArray

TRUE_WEIGHTS = np.array([2.0, -1.0, 0.5])


def fit(address: str, token: str, rank: int, world_size: int) -> NDArray[np.float64]:
    """One rank. It learns from all the ranks' rows, and sees only its own."""
    random = np.random.default_rng(rank)
    rows = random.normal(size=(10_000, 3))
    targets = rows @ TRUE_WEIGHTS + random.normal(size=len(rows))

    weights = np.zeros(3)
    with allhands.join(
        coordinator=address, token=token, rank=rank, world_size=world_size
    ) as comm:
        for _ in range(100):
            gradient = rows.T @ (rows @ weights - targets) / len(rows)
            weights -= 0.1 * comm.all_reduce(gradient) / comm.world_size
    return weights


def main() -> None:
    # On a cluster, connect to its scheduler, and listen on an address that the workers can reach.
    client = Client(n_workers=4, threads_per_worker=1, dashboard_address=None)
    with client:
        workers = list(client.nthreads())
        token, size = secrets.token_hex(), len(workers)
        with allhands.Coordinator(size, "127.0.0.1:0", token=token) as coordinator:
            # Ranks wait for each other, so each needs a worker of its own.
            ranks = [
                client.submit(
                    fit, coordinator.address, token, rank, size, workers=[worker]
                )
                for rank, worker in enumerate(workers)
            ]
            models = [rank.result() for rank in ranks]
    np.testing.assert_array_equal(models, [models[0]] * size)
    np.testing.assert_allclose(models[0], TRUE_WEIGHTS, atol=0.05)
    print(f"{size} workers agree on the weights {models[0].round(2)}")


if __name__ == "__main__":
    main()
