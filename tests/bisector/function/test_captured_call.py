import jax.numpy as jnp
import numpy as np

from fnlib.bisector import Verdict
from fnlib.bisector._function.captured_call import CapturedCall, diagnose_captured_call
from fnlib.bisector._function.program import TracedProgram
from fnlib.bisector._function.worker import WorkerSpec
from tests.bisector import faults
from tests.bisector.faults import X


def diagnose_function(fn, good_outputs, bad_outputs, directory):
    program = TracedProgram.from_function(fn, (X,))
    spec, factory = WorkerSpec.from_current_process(), program.pickle_runner_factory(True)
    call = CapturedCall(spec, factory, program.create_info(), good_outputs, bad_outputs)
    settings = {"timeout": 120, "include_data": False, "progress": print}
    return diagnose_captured_call(call, None, directory, **settings)


def test_captured_crash_is_traced_to_its_operation(tmp_path):
    faulty_identity = faults.create_faulty_identity(faults.raise_error)
    diagnosis = diagnose_function(lambda x: faulty_identity(x + 1) * 2, (), (), tmp_path)
    assert (diagnosis.verdict, diagnosis.culprit.operation) == (Verdict.CRASHED, "faulty")


def test_captured_error_that_also_occurs_op_by_op_is_traced_to_its_operation(tmp_path):
    def fn(x):
        shifted = jnp.sin(x) + 1e6
        return shifted - 1e6

    diagnosis = diagnose_function(fn, [np.sin(X)], [np.asarray(fn(X))], tmp_path)
    assert (diagnosis.verdict, diagnosis.culprit.operation) == (Verdict.ROUNDING, "add")
