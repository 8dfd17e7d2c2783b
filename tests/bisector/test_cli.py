import json
import os
import signal
from pathlib import Path

import pytest

from fnlib.cli import main

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cmd", "echo no such model"], "no such model"),
        (["--cmd", "true", "--bad-on", "("], "bad_on must be a regular expression"),
        (["--cmd", "true", "--check", "./missing"], "cannot be run"),
        (["--cmd", "true", "--rtol", "1"], "only with FILE.py:FN"),
        (["--cmd", "true", "--json", "missing/out.json"], "existing directory"),
        (["--cmd", "true", "--protect", "missing"], "existing paths"),
        (["--cmd", "sleep 600", "--timeout", "0.1"], "longer timeout"),
        (["--cmd", "python model.py", "--reproducer", "model.py"], "must not be the program"),
        (["model.py:fn", "--reproducer", "./model.py"], "must not be the program"),
        (["model.py:fn", "--fresh"], "only with --cmd"),
        (["broken.py:fn"], "ZeroDivisionError"),
        (["missing.py:fn"], "missing.py does not exist"),
        (["model.py"], "FILE.py:FN"),
        (["model.py:other"], "does not define `other`"),
        (["model.py:fn"], "does not define `args`"),
    ],
)
def test_invalid_arguments_exit_with_2_and_name_cause(arguments, message, capsys):
    Path("model.py").write_text("fn = abs")
    Path("broken.py").write_text("1 / 0")
    assert main(["bisect", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_hangup_interrupts_bisection(capsys):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert main(["bisect", "--cmd", f"kill -HUP {os.getpid()}; sleep 600"]) == 130
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert "resume" in capsys.readouterr().err


def test_other_arguments_ignore_expected_and_prints_stay_out_of_json(capsys):
    source = "fn = lambda x: print('hi') or x + 1\nargs, expected, other = (1.0,), 2.0, (5.0,)"
    Path("model.py").write_text(source)
    environment = dict(os.environ)
    assert main(["bisect", "model.py:fn", "--args", "other", "--json", "-"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "agrees"
    assert os.environ == environment


def test_both_subcommands_load_function_from_file(capsys):
    source = (
        "import numpy as np\nfn = lambda x: x * 2 + 1\nargs = (np.ones(4, 'f'),)\nprint('hi')\n"
    )
    Path("model.py").write_text(source + "expected = np.full(4, 4)")
    assert main(["bisect", "model.py:fn", "--json", "-"]) == 1
    assert json.loads(capsys.readouterr().out)["verdict"] == "wrong without jit"
    assert main(["fusion", "model.py:fn"]) == 0
    assert "model.py:2" in capsys.readouterr().out
