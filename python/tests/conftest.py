import os
import socket

import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ALLHANDS_", "FEDERATED_")):
            monkeypatch.delenv(name)


@pytest.fixture
def port():
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]
