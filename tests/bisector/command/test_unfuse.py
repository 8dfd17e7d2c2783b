import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnlib.bisector._command.protobuf import Message


@pytest.mark.slow
def test_limit_fusion_preserves_results_at_every_limit():
    script = Path(__file__).with_name("limited_programs.py")
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    process = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    step_kinds = json.loads(process.stdout)
    assert all(step_kinds.values())
    expected = {"loop", "multi-output"} | ({"library"} if jax.default_backend() == "cpu" else set())
    assert expected <= {kind for kinds in step_kinds.values() for kind in kinds}


@given(st.lists(st.integers(0, 2**64 - 1)), st.lists(st.binary(max_size=200)))
def test_message_round_trips_repeated_fields(integers, strings):
    message = Message(bytes(Message().replace({1: integers, 68: strings})))
    assert (message.get_integers(1), message.get_bytes_list(68)) == (integers, strings)


def test_message_reads_packed_integers_and_preserves_fixed_width_fields():
    data = b"\x0a\x03\x96\x01\x05" + b"\x15abcd" + b"\x19abcdefgh"
    assert Message(data).get_integers(1) == [150, 5]
    assert bytes(Message(data)) == data
