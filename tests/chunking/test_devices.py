import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

TEST_DIRECTORY = Path(__file__).parent


def start_python(*arguments, devices):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=TEST_DIRECTORY.parents[1],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
def test_sharded_tests_pass_on_four_devices():
    tests = start_python("-m", "pytest", "-q", TEST_DIRECTORY / "on_four_devices.py", devices=4)
    output = tests.communicate()[0]
    assert tests.returncode == 0, output


@pytest.mark.slow
def test_two_processes_select_equal_sizes_and_match_one():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [
        start_python(TEST_DIRECTORY / "in_two_processes.py", index, port, devices=1)
        for index in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    first, second = (re.findall(r"sizes \[[\d, ]+\]", output) for output in outputs)
    assert first == second != []
