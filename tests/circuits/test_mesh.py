import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fnlib.circuits as fc
from tests.circuits.reference import build_circuit

SCRIPT = Path(__file__).with_name("on_devices.py")


def run_concurrently(*commands):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen([sys.executable, SCRIPT, *c], env=environment, stderr=subprocess.PIPE)
        for c in commands
    ]
    try:
        for process in processes:
            errors = process.communicate(timeout=900)[1].decode()
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("circuit", ["patches", "chain"])
@pytest.mark.slow
def test_four_devices_give_the_result_of_one(circuit, tmp_path):
    run_concurrently([circuit, tmp_path])


@pytest.mark.slow
def test_memory_falls_with_devices_and_no_parameter_is_gathered(tmp_path):
    run_concurrently(["layout", tmp_path])


@pytest.mark.slow
def test_two_processes_give_the_result_of_one_and_resume(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    run_concurrently(*(["processes", tmp_path, address, rank] for rank in "01"))


def test_mesh_with_unknown_axes_is_rejected():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    with pytest.raises(ValueError, match='only the axes "data" and "fold"'):
        fc.log_prob(build_circuit(fc.linear_tree(2)), [0, 0], mesh=mesh)
