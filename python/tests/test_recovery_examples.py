import importlib.util
import pickle
import re
import sys
from pathlib import Path

import allhands
import pytest
from support import COMMAND, edited, finish, run, script, started, with_a_kill

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "python/examples/elastic_training.py"
DIGITS = ROOT / "examples/data/digits.csv"


def recovery_loop(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (loop,) = (example for example in examples if "recover()" in example)
    return loop


def run_each():
    import runpy

    programs, sys.argv[1:] = sys.argv[2:], sys.argv[1:2]
    for program in programs:
        try:
            runpy.run_path(program)
        except allhands.MismatchError as error:
            print(f"{program} ended with: {error}")
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()
        # Neither rank may go on while the other is still in the last group.
        allhands.join().close()


def assert_each_ends_with_mismatch(folder, *codes):
    """They share their processes, since PyTorch is slow to import."""
    programs = [folder / f"buggy{index}.py" for index in range(len(codes))]
    for program, code in zip(programs, codes):
        # A loop that recovers from the bug would otherwise never end.
        program.write_text(code.replace(".recover()", ".must_not_recover()"))
    launcher = [*COMMAND, "run", "-n", 2, "--", sys.executable]
    output = run(*launcher, script(folder, run_each), DIGITS, *programs)
    for program in programs:
        ends = re.findall(rf"{program.name} ended with: .*\(1000 x f", output)
        assert len(ends) == 2, output


def test_errors_say_whether_recovery_can_help():
    class OwnError(allhands.RankLostError):
        pass

    kinds = [getattr(allhands, it) for it in allhands.__all__ if it.endswith("Error")]
    errors = [pickle.loads(pickle.dumps(kind("text"))) for kind in kinds]
    assert {type(error).__name__ for error in errors if error.recoverable} == {
        "AbortedError",
        "CoordinatorLostError",
        "LinkLostError",
        "RankLeftError",
        "RankLostError",
        "TimeoutError",
    }
    assert OwnError("text").recoverable


def test_the_numpy_loops_end_with_the_error_of_a_bug(tmp_path):
    manual = f"import allhands, numpy as np\n{recovery_loop('docs/python.md')}"
    bug = "np.ones(1024 - 24 * comm.rank)"
    assert_each_ends_with_mismatch(
        tmp_path,
        edited(manual, "np.ones(1024)", bug),
        edited(
            EXAMPLE.read_text(),
            "    place = ",
            f"    comm.all_reduce({bug})\n    place = ",
        ),
    )


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_the_pytorch_loops_end_with_the_error_of_a_bug(tmp_path):
    ddp = EXAMPLE.with_name("ddp_recovery.py").read_text()
    ddp = edited(ddp, "sys.argv[1]", "1")
    manual = ddp[: ddp.index("def loss")] + recovery_loop("docs/pytorch.md")
    manual = f"from torch.nn.parallel import DistributedDataParallel\n{manual}"
    bug = "dist.all_reduce(torch.ones(1024 - 24 * dist.get_rank()))"
    assert_each_ends_with_mismatch(
        tmp_path,
        edited(manual, "train(model)", bug),
        edited(ddp, "    place = ", f"    {bug}\n    place = "),
    )


def test_the_training_example_learns_the_same_through_a_kill(tmp_path):
    program = with_a_kill(tmp_path, EXAMPLE, "training.comm.newcomers()")
    launcher = [*COMMAND, "run", "-n", 3, "--min-ranks", 2, "--restarts", 1, "--"]
    output = run(*launcher, sys.executable, program, DIGITS, 100)
    alone = run(sys.executable, EXAMPLE, DIGITS, 100).splitlines()[-1]
    assert output.count(alone) == 3 and float(alone.split()[1][:-1]) > 0.9, output
    assert re.search(r"\[2\] .* rank 1 of 2 at step 20", output), output
    assert re.search(r"\[0\] .* rank 2 of 3 at step \d\d", output), output


def test_a_printed_line_appears_while_its_rank_runs():
    # If the line is held back, the alarm ends the wait for it.
    code = "import signal, sys; signal.alarm(60); print('step 1'); sys.stdin.readline()"
    launcher = ["env", "-u", "PYTHONUNBUFFERED", *COMMAND, "run", "-n", 1, "--"]
    with started(*launcher, sys.executable, "-c", code) as job:
        assert job.stdout.readline() == "[0] step 1\n"
        finish(job)
