"""Who may connect, and as whom."""

import socket
import stat
import subprocess
import sys
import threading

import grpc
import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fedexec as fx
from fedexec.cli import main
from fedexec.rpc import Address, Credentials, Role, _transport, issue
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._identity import ANY_PARTY, SERVERS
from tests.rpc.training import total
from tests.workers import Workers, fedexec

VALUES = fx.at_clients([1, 2, 3])


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    assert command("certs", folder, "--coordinator", "hub", "--worker", "oslo", "--relay", "north").exit_code == 0
    assert command("certs", folder, "--worker", "rome").exit_code == 0
    return folder


@pytest.fixture(scope="module")
def oslo(ours):
    with Workers() as start:
        yield start("--credentials", ours / "oslo")


def test_a_federation_with_a_relay_and_a_renewal(ours, oslo, start):
    relay, old = (
        start("--credentials", ours / "north", "--child", f"oslo@{oslo.address}"),
        (ours / "hub/key.pem").read_bytes(),
    )
    assert command("certs", ours, "--coordinator", "hub").exit_code == 0
    assert (ours / "hub/key.pem").read_bytes() != old
    with fx.remote([f"north@{relay.address}", oslo.address], credentials=ours / "hub"):
        assert total(VALUES) == 6
    assert {stat.S_IMODE(path.stat().st_mode) for path in ours.rglob("*")} == {0o600, 0o700}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--worker", "hub"], "belongs to coordinator"), (["--worker", "../x"], "valid name"), ([], "at least one")],
)
def test_bad_certificate_requests(ours, arguments, message):
    done = command("certs", ours, *arguments)
    assert (done.exit_code != 0, message in done.output) == (True, True)


def test_each_mistake_is_named(ours, oslo, tmp_path):
    theirs = issue(tmp_path, "hub", Role.COORDINATOR, 1)
    for address, credentials, message in [
        (oslo.address, theirs, "wrong CA"),
        (oslo.address, None, "wrong CA"),
        (f"rome@{oslo.address}", ours / "hub", "wrong name.*'rome'.*'oslo'"),
        (oslo.address, ours / "rome", "wrong role.*worker 'rome'"),
        (oslo.address, issue(ours, "old", Role.COORDINATOR, -0.5), "expired"),
    ]:
        with pytest.raises(fx.WorkerError, match=message):
            fx.remote([address], credentials=credentials)
    with pytest.raises(fx.DataError, match="Cannot load the credentials"):
        fx.remote([oslo.address], credentials=ours)


def test_a_peer_with_the_wrong_role_or_an_expired_certificate(ours):
    for credentials, message in [
        (ours / "hub", "wrong role"),
        (issue(ours, "stale", Role.WORKER, -0.5), "has expired"),
    ]:
        listener = _transport.Listener(Address("127.0.0.1", 0), Credentials(credentials), tuple(Role), print)
        with pytest.raises(fx.WorkerError, match=message):
            fx.remote([str(listener.address)], credentials=ours / "hub")
        listener.close()


@pytest.mark.parametrize("answer", [b"HTTP/1.1 400 Bad Request\r\n\r\n", None])
def test_a_peer_that_speaks_no_tls(answer):
    with socket.create_server(("127.0.0.1", 0)) as server:
        if answer:
            threading.Thread(target=lambda: (peer := server.accept()[0]).sendall(answer) or peer.recv(1)).start()
        with pytest.raises(fx.WorkerError, match="no TLS"):
            fx.remote([f"127.0.0.1:{server.getsockname()[1]}"])


def test_the_worker_itself_refuses_workers_strangers_and_plain_text(ours, oslo, tmp_path):
    stream = _transport.dial(Address.parse(oslo.address), Credentials(ours / "rome"), SERVERS)
    with pytest.raises(fx.WorkerError, match="wrong role"):
        stream.greet(pb.Hello())
    stream.close()

    def health(channel):
        with channel:
            return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10).status

    hub, stranger = Credentials(ours / "hub"), Credentials(issue(tmp_path, "hub", Role.COORDINATOR, 1))
    named = [("grpc.ssl_target_name_override", ANY_PARTY), ("grpc.enable_http_proxy", 0)]
    for keys in [(), (stranger.key, stranger.certificate)]:
        with pytest.raises(grpc.RpcError):
            health(grpc.secure_channel(oslo.address, grpc.ssl_channel_credentials(hub.authority, *keys), named))
    with pytest.raises(grpc.RpcError):
        health(grpc.insecure_channel(oslo.address, named))
    serving = health(_transport.open_channel(Address.parse(oslo.address), hub, ANY_PARTY))
    assert serving == health_pb2.HealthCheckResponse.SERVING


def test_a_worker_will_not_start_in_a_role_or_under_a_name_that_is_not_its_own(ours, oslo):
    for arguments, message in [
        (["--credentials", ours / "rome", "--child", oslo.address], "wrong role"),
        (["--credentials", ours / "rome", "--name", "oslo"], "wrong name"),
        (["--credentials", ours / "hub"], "wrong role"),
    ]:
        done = command("worker", "--listen", "127.0.0.1:0", *arguments)
        assert (done.exit_code, message in done.output) == (1, True)


def test_a_dialling_worker_joins_under_its_certificates_name_alone(ours, start, tmp_path):
    runtime = fx.listen("127.0.0.1:0", workers=["oslo"], credentials=ours / "hub")
    stream = _transport.dial(Address.parse(runtime.address), Credentials(ours / "rome"), (Role.COORDINATOR,))
    stream.greet(pb.Hello(name="oslo", sites=1, platforms=["cpu"]))
    with pytest.raises(fx.WorkerError, match="wrong name: 'rome'"):
        stream.receive()
    stream.close()

    start("--credentials", ours / "oslo", connect=f"hub@{runtime.address}")
    uninvited = {"wrong name": ours / "rome", "wrong CA": issue(tmp_path, "oslo", Role.WORKER, 1)}
    for message, credentials in uninvited.items():
        done = fedexec("worker", "--connect", runtime.address, "--credentials", credentials)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    with runtime:
        assert total(VALUES) == 6


def test_the_automatic_credentials_serve_loopback_only(monkeypatch):
    monkeypatch.setattr(socket, "create_connection", lambda *_: pytest.fail("it must refuse before it dials"))
    with pytest.raises(fx.WorkerError, match="loopback only"):
        fx.remote(["worker.invalid:7001"])
    with pytest.raises(fx.WorkerError, match="loopback only"):
        fx.listen("worker.invalid:0", 1)
    assert "loopback only" in command("worker", "--listen", "worker.invalid:0").output


def test_processes_that_start_at_once_agree_on_private_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    script = "from fedexec.rpc import Credentials; print(flush=True); input(); print(Credentials().authority)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes, bufsize=0) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    assert {process.communicate()[0] for process in processes} == {f"{Credentials().authority}\n".encode()}
    assert [path.name for path in (tmp_path / "fedexec").iterdir()] == ["local"]
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
