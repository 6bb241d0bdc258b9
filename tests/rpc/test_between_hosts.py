"""TLS between hosts, and a partition. The hosts are network namespaces that this test makes, joined by veth pairs."""

import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

import fedexec as fx
from fedexec.rpc import Role, issue
from tests.rpc.training import ALGORITHM, as_dataset, initial_state, table
from tests.support import assert_close, eventually
from tests.workers import Workers

ISOLATED = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.slow
def test_a_partition_between_hosts():
    if not shutil.which("ip") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("it needs iproute2 and user namespaces")
    script = [sys.executable, "-m", "tests.rpc.test_between_hosts"]
    done = subprocess.run([*ISOLATED, *script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def add_host(number):
    """It is 10.0.N.2, and reaches only this host, as 10.0.N.1."""
    shell(f"""
        ip netns add site{number}
        ip link add to{number} type veth peer name uplink netns site{number}
        ip address add 10.0.{number}.1/24 dev to{number} && ip link set to{number} up
        ip -n site{number} address add 10.0.{number}.2/24 dev uplink && ip -n site{number} link set uplink up
    """)
    return ["ip", "netns", "exec", f"site{number}"]


def in_isolation(folder, start):
    shell("mount -t tmpfs none /run && ip link set lo up")
    hub, data = issue(folder, "hub", Role.COORDINATOR, 1), as_dataset(table(range(12), range(1, 13)))
    sites = {number: (issue(folder, f"site{number}", Role.WORKER, 1), add_host(number)) for number in (1, 2, 3, 4)}
    listening = [start("--credentials", sites[n][0], listen="0.0.0.0:7001", prefix=sites[n][1]) for n in (1, 2)]
    dialling = [start("--credentials", sites[n][0], connect=f"hub@10.0.{n}.1:7000", prefix=sites[n][1]) for n in (3, 4)]
    assert all(worker.address for worker in listening)
    with pytest.raises(fx.WorkerError, match="loopback only"):
        fx.remote(["10.0.1.2:7001"])

    def step():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return ALGORITHM.step(initial_state(), data.all()), [str(warning.message) for warning in caught]

    dialled = fx.remote(["site1@10.0.1.2:7001", "site2@10.0.2.2:7001"], hub)
    with fx.compose([dialled, fx.listen("0.0.0.0:7000", ["site3", "site4"], hub)]):
        calm, _ = step()
        shell("ip -n site2 address flush uplink && ip -n site4 address flush uplink")  # packets vanish in silence
        result, warned = step()
        assert_close(result, calm, rtol=0, atol=0)
        assert sorted(message.split("'")[1] for message in warned) == ["site2", "site4"]
        shell("for n in 2 4; do ip -n site$n address add 10.0.$n.2/24 dev uplink; done")
        eventually(lambda: not step()[1], 30)
        assert_close(step()[0], calm, rtol=0, atol=0)
    assert all(worker.process.poll() is None for worker in listening + dialling)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Workers() as workers:
        in_isolation(Path(scratch), workers)
