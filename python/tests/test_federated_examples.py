"""The federated examples, as three processes each, with a record of all that they and the hub receive."""

import re
import runpy
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import lightgbm
import numpy as np
import pytest
from federated_support import count_found, job, leaks, pieces
from support import edited, finish, started

ROOT = Path(__file__).parents[2]
BOOSTING = ROOT / "python/examples/federated_lightgbm.py"
AVERAGING = ROOT / "python/examples/federated_averaging.py"
DIGITS = ROOT / "examples/data/digits.csv"
HUB_READS_ALL = {"the hub has inputs", "the hub has results"}


def site(job, rank, *arguments):
    return started(sys.executable, *arguments, OMP_NUM_THREADS=1, **job.variables(rank))


def run_sites(folder, is_masked, arguments):
    """The job, and the last line that all its sites print."""
    with job(folder, is_masked=is_masked) as ours, ExitStack() as stack:
        sites = [stack.enter_context(site(ours, it, *arguments(it))) for it in range(3)]
        (line,) = {finish(it).splitlines()[-1] for it in sites}
    return ours, line


def test_lightgbm_scores_as_on_the_pooled_patients_and_shows_none(tmp_path):
    metrics = pytest.importorskip("sklearn.metrics")
    pandas = pytest.importorskip("pandas")
    clear, _ = run_sites(tmp_path / "clear", False, lambda _: [BOOSTING])
    masked, line = run_sites(tmp_path, True, lambda it: [BOOSTING, tmp_path / str(it)])

    (model,) = {(tmp_path / str(it)).read_text() for it in range(3)}
    example = runpy.run_path(BOOSTING)
    clinics = list(map(example["load_patients"], range(3)))
    training, held_out = map(pandas.concat, zip(*clinics))
    pooled = example["train"](training, held_out, {"num_threads": 1})
    booster = lightgbm.Booster(model_str=model)
    scores = booster.predict(held_out.drop(columns="target"), num_threads=1)
    auc = metrics.roc_auc_score(held_out.target, scores)
    assert auc == pytest.approx(pooled.best_score["valid_0"]["auc"], abs=0.005)
    loss, binned_auc = map(float, re.findall(r"\d\.\d+", line))
    assert loss == pytest.approx(metrics.log_loss(held_out.target, scores), abs=1e-4)
    assert binned_auc == pytest.approx(auc, abs=0.005)

    # Only LightGBM's C++ has the inputs, so they are read from the run without masks.
    inputs = list(map(clear.float_inputs, range(3)))
    assert leaks(clear, inputs) == HUB_READS_ALL
    assert leaks(masked, inputs, clear.sums()) == set()
    # A cut may be a round number that a patient has too, such as 12.5.
    values = pandas.concat([training, held_out]).to_numpy().ravel()
    values = pieces([values[values != values.astype(np.float32)].tobytes()], 1)
    seen = [it for rank in range(3) for it in masked.seen_by_party(rank)]
    assert len(values) > 10_000
    assert not count_found(values, [*seen, *masked.seen_by_hub()], 1)
    assert b"mean radius" in b"".join(clear.seen_by_hub())
    assert b"mean radius" not in b"".join(masked.seen_by_hub())


def accuracy_on_the_pooled_images(steps):
    """The example's model, as one process trains it."""
    import torch

    table = torch.tensor(np.loadtxt(DIGITS, np.float32, delimiter=",", skiprows=1))
    images, digits = table[:, :-1] / 16, table[:, -1].long()
    rows = torch.tensor([it for it in range(len(table)) if it % 5])
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)
    )
    for batch in rows[torch.randint(len(rows), (steps, 96))]:
        model.zero_grad()
        torch.nn.functional.cross_entropy(
            model(images[batch]), digits[batch]
        ).backward()
        for it in model.parameters():
            it.data -= 0.2 * it.grad
    return float((model(images[::5]).argmax(1) == digits[::5]).float().mean())


def test_averaging_survives_a_dropout_and_shows_no_sites_model(tmp_path):
    pytest.importorskip("torch")
    # Each site saves its inputs. Site 1 dies while the others wait in a sum, and the training is so
    # short that it must then wait for that site.
    additions = """
    import time
    with open(os.environ["FEDERATED_TRANSCRIPT_PATH"] + ".inputs", "a") as file:
        print((len(our_rows) / training.world_size * weights).tobytes().hex(), file=file)
    if (SITE, training.step) == (1, 10):
        os.kill(os.getpid(), 9)
    while (training.world_size, training.step) == (2, 15) and not training.comm.newcomers():
        time.sleep(0.05)
    return allhands.Mean"""
    program = tmp_path / "averaging.py"
    program.write_text(
        edited(AVERAGING.read_text(), "\n    return allhands.Mean", additions)
    )

    def inputs(folder):
        texts = ((folder / f"{it}.jsonl.inputs").read_text() for it in range(3))
        return [list(map(bytes.fromhex, it.split())) for it in texts]

    options = ["--liveness-timeout", "3s"]
    with job(tmp_path, options=options) as masked, ExitStack() as stack:

        def start(rank):
            return stack.enter_context(site(masked, rank, program, DIGITS, 150))

        first, killed, last = map(start, range(3))
        finish(killed, -signal.SIGKILL)
        assert any("one of 2 sites at round 10" in line for line in first.stdout)
        outputs = list(map(finish, [start(1), last, first]))

    groups = [re.findall(r"one of (\d) sites at round (\d+)", it) for it in outputs]
    assert groups[:2] == [[("3", "16")], [("3", "0"), ("2", "10"), ("3", "16")]]
    (line,) = {it.splitlines()[-1] for it in outputs}
    # A site alone has at most half of the digits.
    assert float(line.split()[1][:-1]) > accuracy_on_the_pooled_images(600) - 0.03
    # One sum has failed, and its inputs were not sent again.
    for ours in inputs(tmp_path)[::2]:
        assert len(ours) == len(set(ours)) == 151

    assert leaks(masked, inputs(tmp_path)) == set()
    clear, _ = run_sites(tmp_path / "clear", False, lambda _: [program, DIGITS, 2])
    assert leaks(clear, inputs(tmp_path / "clear")) == HUB_READS_ALL
