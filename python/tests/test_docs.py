import re
import sys
from pathlib import Path

from support import COMMAND, run


def test_the_manuals_examples_run(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(examples) == 4
    for example in examples:
        program = tmp_path / "example.py"
        program.write_text(f"import allhands, numpy as np\n{example}")
        run(*COMMAND, "run", "-n", 2, "--", sys.executable, program)
