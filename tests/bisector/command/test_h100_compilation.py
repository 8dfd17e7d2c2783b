"""The interceptor on XLA:GPU's pipeline, compiled for an H100 but not run."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from benchmarks.harness.h100 import compile_for_h100, is_cuda_plugin_installed
from fnlib.bisector._command.config import CompilationConfig, CompilationReport
from fnlib.bisector._command.fusion_body import FusionKind
from fnlib.bisector._command.fusion_step import describe_step, list_likely_remedies
from fnlib.bisector._command.intercept import Interceptor
from fnlib.bisector._options import HIGHEST_PRECISION, create_dump_options, list_dumped_passes
from fnlib.jaxprs import hlo, jax_internals
from tests.bisector.faults import LEG_LINE, compute_leg, require_platform

pytestmark = pytest.mark.skipif(not is_cuda_plugin_installed(), reason="needs jax[cuda13]")


@pytest.fixture(autouse=True)
def require_cpu_host():
    require_platform("cpu", "on a GPU, autotuning selects the kernels and other tests run them")


MATRIX = jax.ShapeDtypeStruct((256, 256), jnp.float32)


def reduce_rows(a, b):
    return jnp.sum(a * b - a, axis=1)


def update_moments(a, b):
    product = a * b
    return jnp.sin(product + b), product - a


def multiply_matrices(a, b):
    return jnp.negative(a) @ b


def normalize_rows(a, b):
    exponentials = jnp.exp(a)
    return exponentials / exponentials.sum(1, keepdims=True)


def compile_intercepted(function, tmp_path, config):
    """Return the optimized module and the interceptor's report."""
    log_file = tmp_path / "log"
    log_file.write_text("")
    interceptor = Interceptor(config, log_file)

    def compile_module(*args, **kwargs):
        return interceptor.compile_module(None, *args, **kwargs)

    with mock.patch.object(jax_internals.compiler, "compile_or_get_cached", compile_module):
        compiled = compile_for_h100(lambda *args: function(*args), MATRIX, MATRIX)
    return hlo.parse_module(compiled.as_text()), CompilationReport.from_log(log_file)


def describe_dataflow(module, computation=None, parameters=None):
    """Return the root as a nested expression, regardless of kernel boundaries and copies."""
    computation, values = computation or module.entry, {}
    for instruction in computation:
        operands = tuple(values[name] for name in instruction.operands)
        if instruction.opcode == "parameter" and parameters is not None:
            value = parameters[int(instruction.literal)]
        elif instruction.opcode == "fusion":
            value = describe_dataflow(module, module.body(instruction), operands)
        elif instruction.opcode == "get-tuple-element" and operands[0][0] == "tuple":
            value = operands[0][-1][instruction.integers("index")[0]]
        elif instruction.opcode == "copy":
            (value,) = operands
        else:
            dimensions = instruction.attributes.get("dimensions")
            value = (
                instruction.opcode,
                instruction.shapes,
                instruction.literal,
                dimensions,
                operands,
            )
        values[instruction.name] = value
    return values[computation.root.name]


def count_fusion_features(module):
    """Count the distinct fused producers, and the Triton, multi-output and cluster kernels."""
    fusions = [x for c in module.computations.values() for x in c if x.opcode == "fusion"]
    special_count, fused_producers = 0, set()
    for fusion in fusions:
        body = module.body(fusion)
        special_count += fusion.attributes["kind"] == "kCustom" or body.root.opcode == "tuple"
        # Metadata identifies an instruction across its duplicates.
        fused_producers |= {
            (operand.opcode, operand.attributes.get("metadata"))
            for user in body
            if user.opcode not in ("tuple", "get-tuple-element", "fusion")
            for operand in body.operands(user)
            if operand.opcode not in ("parameter", "constant")
        }
    return len(fused_producers) + special_count


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (reduce_rows, FusionKind.LOOP),
        (update_moments, FusionKind.MULTI_OUTPUT),
        (multiply_matrices, FusionKind.TRITON_GEMM),
        (normalize_rows, FusionKind.TRITON),
    ],
)
def test_each_limit_compiles_and_adds_one_fusion_step(function, kind, tmp_path):
    unlimited, report = compile_intercepted(function, tmp_path, CompilationConfig())
    modules, kinds = [], set()
    for limit in range(report.step_count):
        config = CompilationConfig(limit, reported_step=limit)
        module, limited_report = compile_intercepted(function, tmp_path, config)
        assert limited_report.step_count == report.step_count
        assert describe_dataflow(module) == describe_dataflow(unlimited)
        modules.append(module)
        kinds.add(limited_report.step["kind"])
    assert (report.platform, len(report.module_names)) == ("gpu", 1)
    assert kind in kinds
    counts = list(map(count_fusion_features, [*modules, unlimited]))
    assert counts == list(range(report.step_count + 1))


def test_gpu_step_leads_to_source_line_and_remedy(tmp_path):
    steps = [
        compile_intercepted(compute_leg, tmp_path, CompilationConfig(limit, reported_step=1))[
            1
        ].step
        for limit in (1, 2)
    ]
    culprit, kernels = describe_step(*steps)
    assert (culprit.line, culprit.operation[:3]) == (LEG_LINE, "mul")
    assert (kernels.before.count("fusion("), kernels.after.count("fusion(")) == (2, 1)
    remedy = list_likely_remedies(FusionKind(steps[1]["kind"]), "gpu")[0]
    _, report = compile_intercepted(compute_leg, tmp_path, CompilationConfig(options=remedy))
    assert report.step_count == 0


def test_gpu_options_disable_triton_gemm_and_tf32(tmp_path):
    def compile_product(options):
        module, _ = compile_intercepted(jnp.matmul, tmp_path, CompilationConfig(options=options))
        return "\n".join(x.text for x in itertools.chain(*module.computations.values())).lower()

    default = compile_product(create_dump_options(str(tmp_path / "dump")))
    assert "triton-gemm-rewriter" in list_dumped_passes(str(tmp_path / "dump"))
    assert "__triton" in default
    assert "highest" not in default
    assert "__triton" not in compile_product(list_likely_remedies(FusionKind.TRITON_GEMM, "gpu")[0])
    assert "highest" in compile_product(HIGHEST_PRECISION)
