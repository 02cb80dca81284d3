"""Three clinics train one LightGBM model from masked sums of their patients' rows.

    allhands hub -n 3 &
    export FEDERATED_SERVER_ADDRESS=127.0.0.1:9091 FEDERATED_WORLD_SIZE=3
    for rank in 0 1 2; do FEDERATED_RANK=$rank python federated_lightgbm.py model-$rank.txt & done

The data is Breast Cancer Wisconsin (Diagnostic), by W. Wolberg, O. Mangasarian, N. Street and W. Street
(UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships it. The first clinic sees only
small tumours, which are all benign. The last clinic sees only large ones, which are mostly malignant.
"""

import os
import sys
from typing import Any

import allhands
import lightgbm
from sklearn.datasets import load_breast_cancer  # type: ignore[import-untyped]

SETTINGS = {
    "objective": "binary",
    "metric": ["binary_logloss", "auc"],
    "num_leaves": 6,
    "learning_rate": 0.3,
    "num_iterations": 20,
    "verbosity": -1,
}
CLINICS = [slice(0, 80), slice(80, 400), slice(400, None)]


def load_patients(clinic: int) -> tuple[Any, Any]:
    """Stands for a clinic's own records. Every fourth patient is held out."""
    everyone = load_breast_cancer(as_frame=True).frame
    patients = everyone.sort_values("mean radius", kind="stable")[CLINICS[clinic]]
    return patients[patients.index % 4 != 0], patients[patients.index % 4 == 0]


def train(training: Any, held_out: Any, params: dict[str, Any]) -> lightgbm.Booster:
    rows, validation = (
        lightgbm.Dataset(it.drop(columns="target"), it["target"])
        for it in (training, held_out)
    )
    return lightgbm.train(SETTINGS | params, rows, valid_sets=[validation])


if __name__ == "__main__":
    training, held_out = load_patients(int(os.environ["FEDERATED_RANK"]))
    with allhands.join() as comm, allhands.lightgbm.network(comm) as params:
        booster = train(training, held_out, params)
    if len(sys.argv) > 1:
        booster.save_model(sys.argv[1])
    loss, auc = booster.best_score["valid_0"].values()
    print(f"on all clinics' held-out patients: log loss {loss:.4f}, AUC {auc:.4f}")
