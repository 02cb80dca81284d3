"""Runs the tests that torchft ships for `ProcessGroupGloo`, with ours in its place.

python python/suites/torchft_suite.py
"""

import sys
import unittest
from unittest.mock import patch

from allhands.torchft import ProcessGroupAllhands
from torchft import process_group_test as suite


class OnEveryCollective(suite.NormalGlooMultiPgTest):
    # They run by name, and this must come before those that end a rank.
    def test_also_those_that_gloo_lacks(self) -> None:
        for collective in self.SKIP:
            self._run_parallel(collective)


def main() -> int:
    cases = unittest.defaultTestLoader.loadTestsFromTestCase
    alone = [it for it in cases(suite.ProcessGroupTest) if "baby" not in str(it)]
    with patch.object(suite, "ProcessGroupGloo", ProcessGroupAllhands):
        tests = unittest.TestSuite([*alone, cases(OnEveryCollective)])
        result = unittest.TextTestRunner(buffer=True).run(tests)
    return not result.wasSuccessful()


if __name__ == "__main__":
    sys.exit(main())
