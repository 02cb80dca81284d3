import os

import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ALLHANDS_", "FEDERATED_")):
            monkeypatch.delenv(name)
