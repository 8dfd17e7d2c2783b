import jax
import pytest

from fnlib.bisector import Outcome
from fnlib.bisector._options import (
    DISABLED_PASSES,
    MATMUL_PRECISION,
    find_remedies,
    get_disabled_passes,
)

GOOD, BAD, SKIP = Outcome


@pytest.mark.parametrize("faulty_passes", [{"b"}, {"a", "c"}])
def test_find_remedies_returns_minimal_set_without_required_passes(faulty_passes):
    def probe(options):
        disabled = set(options[DISABLED_PASSES].split(","))
        assert "copy-insertion" not in disabled
        return SKIP if "mandatory" in disabled else GOOD if faulty_passes <= disabled else BAD

    remedies = find_remedies(["a", "b", "copy-insertion", "mandatory", "c", "d"], "cpu", probe)
    assert set(get_disabled_passes(remedies)) == faulty_passes


def test_find_remedies_tries_options_when_no_pass_helps():
    expected = {"xla_gpu_enable_command_buffer": ""}
    remedies = find_remedies(
        ["a", "b"], "gpu", lambda options: GOOD if options == expected else BAD
    )
    assert remedies == (expected,)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_installed_jaxlib_accepts_every_option(platform):
    options = {}
    find_remedies([], platform, lambda candidate: options.update(candidate) or BAD)
    options.pop(MATMUL_PRECISION, None)
    assert len(options) >= 6
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
