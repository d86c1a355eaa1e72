"""Two hosts, as network namespaces that the test makes, under torchrun's own rendezvous."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.runs import ROOT, wait_until

ADDRESSES = "10.77.0.1", "10.77.0.2"  # they exist only inside the namespaces
HANG_TIMEOUT = 12


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Their names. A cable joins them, whose end is `cable` in each."""
    if sys.platform != "linux" or not shutil.which("ip"):
        pytest.skip("needs iproute2")
    names = [f"pcdet-{os.getpid()}-{number}" for number in range(2)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            other_end = "peer", "name", "cable", "netns", names[1]
            ip("-n", names[0], "link", "add", "name", "cable", "type", "veth", *other_end)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", "dev", device, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def ranks_of(agent):
    children = (path.read_text().split() for path in Path(f"/proc/{agent.pid}/task").glob("*/children"))
    return [int(child) for some in children for child in some]


@pytest.mark.long
@pytest.mark.usefixtures("clean_run")  # or compiling could pass for a hang
def test_a_run_outlives_a_host_and_its_link_and_resumes_on_fewer_ranks(runner, hosts):
    flags = "--epochs", 40, "--logger_iter_interval", 1, "--set", "OPTIMIZATION.GUARD.HANG_TIMEOUT", HANG_TIMEOUT
    agents = []
    for number, (host, address) in enumerate(zip(hosts, ADDRESSES, strict=True)):
        command = ["ip", "netns", "exec", host, sys.executable, ROOT / "tools" / "scripts" / "launch.py"]
        command += ["--nnodes=2", "--nproc-per-node=1", f"--local-addr={address}", "--rdzv-backend=c10d"]
        command += [f"--rdzv-endpoint={ADDRESSES[0]}:29400", "--rdzv-id=test", f"--rdzv-conf=is_host={1 - number}"]
        command += [ROOT / "tools" / "train.py"]
        slow = [{"kind": "sleep", "seconds": 0.2}]
        agents.append(runner.start(*flags, faults=slow, command=command, env={"GLOO_SOCKET_IFNAME": "cable"}))

    def printed():
        return "".join(map(runner.printed, agents))

    def wait_for_training(start):
        """Until the ranks have started this often, and have trained three steps since."""

        def is_training():
            assert all(agent.poll() is None for agent in agents), printed()
            logs = sorted(runner.output.glob("train_*.log"))
            texts = [text for text in map(Path.read_text, logs) if "one of 2 ranks" in text]
            return len(texts) >= start and len(re.findall(r"step \d+/80", texts[-1])) >= 3

        wait_until(is_training)

    wait_for_training(start=1)
    for rank in ranks_of(agents[1]):
        os.kill(rank, signal.SIGKILL)
    wait_for_training(start=2)
    assert [(incident["cause"], incident["action"]) for incident in runner.incidents()] == [
        ("process_death", "restart")
    ]

    ip("-n", hosts[1], "link", "set", "dev", "cable", "down")
    time.sleep(2.5 * HANG_TIMEOUT)
    ip("-n", hosts[1], "link", "set", "dev", "cable", "up")
    wait_for_training(start=3)
    recorded = runner.incidents()
    assert len(recorded) == 2
    assert "set_aside" not in [incident["action"] for incident in recorded]

    for agent in agents:
        agent.terminate()
    assert [runner.finish(agent).status for agent in agents] == [143, 143], printed()
    result = runner.train("--epochs", 40, "--batch_size", 4)
    assert (result.status, "ranks: 2 -> 1" in result.output) == (0, True), result.output
    assert runner.weights("checkpoint_epoch_40")["global_step"] == 80
    assert runner.incidents() == recorded
