"""Who gets in, and what the hub's log says of those who do not."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tasks
from cluster import Cluster, Server, Tls, WorkerError
from conftest import ALLHANDS, PARTY, Authority


def openssl(*args: str | Path) -> None:
    subprocess.run(["openssl", *args], check=True, capture_output=True)


def check_a_mixed_pair(cluster: Cluster, server: Server, stock: Tls, ours: Tls) -> None:
    worker = cluster.worker(server.settings(0, stock), tasks.add_64_mib)
    party = cluster.party(server.settings(1, ours), PARTY, "large")
    party.result()
    assert worker.result()


def test_a_client_without_a_certificate_is_refused(
    cluster: Cluster, ca: Authority
) -> None:
    hub = cluster.hub(1, tls=ca.server())
    with pytest.raises(WorkerError, match="the hub needs TLS"):
        cluster.worker(hub.settings(0), tasks.add, np.ones(1)).result()
    hub.wait_for_log("refused the handshake", "plaintext")
    with pytest.raises(WorkerError, match="the hub needs TLS"):
        cluster.party(hub.settings(0), PARTY, "large").result()

    # XGBoost cannot be told to use TLS without a certificate, but any other client can.
    command = ["openssl", "s_client", "-connect", f"127.0.0.1:{hub.port}", "-ign_eof"]
    refused = subprocess.run(
        command, input=b"", capture_output=True, timeout=60, check=False
    )
    assert b"certificate required" in refused.stderr
    hub.wait_for_log("refused the handshake", "it sent no certificate")


def test_a_client_of_another_ca_is_refused(
    cluster: Cluster, ca: Authority, other_ca: Authority
) -> None:
    hub = cluster.hub(1, tls=ca.server())
    stranger = dataclasses.replace(other_ca.party(0), trusted=ca.party(0).trusted)
    worker = cluster.worker(hub.settings(0, stranger), tasks.add, np.ones(1))
    for _attempt in range(2):
        hub.wait_for_log("refused the handshake", "not from a CA that we trust")
    assert not worker.has_finished()
    for server in [hub, cluster.stock_server(1, ca.server())]:
        with pytest.raises(WorkerError, match="certificate"):
            cluster.party(server.settings(0, stranger), PARTY, "large").result()


def test_a_worker_that_does_not_trust_the_hub_is_logged(
    cluster: Cluster, ca: Authority, other_ca: Authority
) -> None:
    hub = cluster.hub(1, tls=ca.server())
    cluster.worker(hub.settings(0, other_ca.party(0)), tasks.add, np.ones(1))
    hub.wait_for_log("refused the handshake", "trust")


def test_a_certificate_is_good_for_one_rank(cluster: Cluster, ca: Authority) -> None:
    hub = cluster.hub(2, "--tie-ranks", tls=ca.server())
    with pytest.raises(
        WorkerError, match="a certificate for rank 1 cannot act as rank 0"
    ):
        cluster.worker(hub.settings(0, ca.party(1)), tasks.add, np.ones(1)).result()


@pytest.mark.parametrize(
    "key_type", [["rsa:2048"], ["ec", "-pkeyopt", "ec_paramgen_curve:P-384"]]
)
def test_a_request_made_by_openssl_is_signed(
    cluster: Cluster, ca: Authority, tmp_path: Path, key_type: list[str]
) -> None:
    folder = shutil.copytree(
        ca.folder, tmp_path / "ca", ignore=shutil.ignore_patterns("party-0*")
    )
    key, request = tmp_path / "key.pem", tmp_path / "request.pem"
    files = ["-keyout", str(key), "-out", str(request)]
    openssl("req", "-newkey", *key_type, "-nodes", "-subj", "/CN=Clinic", *files)
    sign = ["certs", "--sign", str(request), "--rank", "0", "--out", str(folder)]
    subprocess.run([ALLHANDS, *sign], check=True)

    hub = cluster.hub(2, "--tie-ranks", tls=ca.server())
    signed = Tls(folder / "party-0.pem", key, folder / "ca.pem")
    check_a_mixed_pair(cluster, hub, signed, ca.party(1))
    hub.wait_for_log("rank 0 arrived", "Clinic")


@pytest.mark.parametrize("stock", [False, True], ids=["hub", "stock-server"])
def test_the_self_signed_pair_that_xgboost_users_have_works(
    cluster: Cluster, tmp_path: Path, stock: bool
) -> None:
    for name in ["server", "client"]:
        files = ["-keyout", f"{tmp_path}/{name}.key", "-out", f"{tmp_path}/{name}.pem"]
        openssl(
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-subj",
            "/CN=localhost",
            *files,
        )
    serving = Tls(
        tmp_path / "server.pem", tmp_path / "server.key", tmp_path / "client.pem"
    )
    calling = Tls(
        tmp_path / "client.pem", tmp_path / "client.key", tmp_path / "server.pem"
    )
    server = cluster.stock_server(2, serving) if stock else cluster.hub(2, tls=serving)
    check_a_mixed_pair(cluster, server, calling, calling)


def test_a_version_1_certificate_is_explained_and_the_advice_works(
    cluster: Cluster, ca: Authority, tmp_path: Path
) -> None:
    cert, key, request = (tmp_path / name for name in ["old.pem", "key.pem", "csr"])
    new_key = ["-newkey", "rsa:2048", "-nodes", "-keyout", str(key)]
    openssl("req", *new_key, "-subj", "/CN=old", "-out", request)
    signer = ["-CA", str(ca.folder / "ca.pem"), "-CAkey", str(ca.folder / "ca-key.pem")]
    sign = ["x509", "-req", "-in", str(request), *signer, "-set_serial", "7"]
    openssl(*sign, "-out", cert)
    text = subprocess.check_output(["openssl", "x509", "-text", "-in", cert])
    if b"Version: 1" not in text:
        pytest.skip("this openssl no longer makes version 1 certificates")

    hub, old = cluster.hub(1, tls=ca.server()), Tls(cert, key, ca.folder / "ca.pem")
    with pytest.raises(WorkerError, match=r"old\.pem.* X\.509 version 1.*-extfile"):
        cluster.party(hub.settings(0, old), PARTY, "large").result()
    refused = cluster.worker(hub.settings(0, old), tasks.add, np.ones(1))
    hub.wait_for_log("refused the handshake", "X.509 version 1", "-extfile")
    refused.process.kill()

    (tmp_path / "names").write_text("subjectAltName=DNS:localhost")
    openssl(*sign, "-extfile", tmp_path / "names", "-out", cert)
    assert cluster.worker(hub.settings(0, old), tasks.add, np.ones(1)).result() == [1]
