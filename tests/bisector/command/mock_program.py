"""A program that starts at once and reports compilations without using JAX."""

import shlex
import sys
import textwrap
from pathlib import Path

PYTHON = shlex.quote(sys.executable)

# It reports 100 fusion steps in two modules, and appends each run's limit to the file "runs".
_PREAMBLE = """
import json, os, sys
log_file, config = json.loads(os.environ.get("FNLIB_INTERCEPT", '["/dev/null", {}]'))
limit = 100 if config.get("limit") is None else config["limit"]
options = str(config.get("options")) + os.environ.get("XLA_FLAGS", "")
def report(**event):
    print(json.dumps(event), file=open(log_file, "a"), flush=True)
report(step_count=100, module_names=["jit_first", "jit_second"])
print(limit, file=open("runs", "a"))
"""


def write_mock_program(body):
    """Write `program.py` into the working directory, and return the command that runs it."""
    Path("program.py").write_text(_PREAMBLE + textwrap.dedent(body))
    return f"{PYTHON} program.py"
