"""The code in the manual, the examples and the docstrings runs, and the manual's links resolve."""

import doctest
import importlib
import importlib.util
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXAMPLES = ROOT / "docs" / "examples"
OPTIONAL_DEPENDENCIES = {
    **{module: module for module in ("torch", "openfold3", "cirkit", "transformers")},
    "fnlib_torch": "torch",
}
SEPARATELY_TESTED_EXAMPLES = {"circuits_digits.py", "circuits_mnist.py", "circuits_text.py"}


def get_test_id(path):
    return str(path.relative_to(ROOT))


def skip_if_dependency_is_missing(code):
    for module in re.findall(r"^\s*(?:import|from) (\w+)", code, re.MULTILINE):
        dependency = OPTIONAL_DEPENDENCIES.get(module)
        if dependency and importlib.util.find_spec(dependency) is None:
            pytest.skip(f"requires {dependency}")


def run_script(script, *arguments, directory):
    command = [sys.executable, script, *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=get_test_id
)
def test_page_code_runs(page, tmp_path):
    code = "\n".join(CODE_BLOCK.findall(page.read_text()))
    skip_if_dependency_is_missing(code)
    (tmp_path / "page.py").write_text(code)
    run_script("page.py", directory=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=get_test_id)
def test_page_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    sorted(path for path in EXAMPLES.glob("*.py") if path.name not in SEPARATELY_TESTED_EXAMPLES),
    ids=get_test_id,
)
def test_example_runs(script, tmp_path):
    skip_if_dependency_is_missing(script.read_text())
    run_script(script, directory=tmp_path)


@pytest.mark.slow
def test_digits_example_beats_independent_pixels(tmp_path):
    output = run_script(EXAMPLES / "circuits_digits.py", directory=tmp_path)
    circuit_bits, baseline_bits = map(float, re.findall(r"\d\.\d{3}", output))
    assert circuit_bits < baseline_bits - 0.1


@pytest.mark.slow
def test_mnist_example_learns_constant_images(tmp_path):
    images = np.zeros((600, 784), np.uint8)
    np.savez(tmp_path / "zeros.npz", x_train=images, x_test=images[:20])
    output = run_script(
        EXAMPLES / "circuits_mnist.py", "zeros.npz", "--units=2", directory=tmp_path
    )
    assert float(re.search(r"([\d.]+) test bits", output)[1]) < 7


@pytest.mark.slow
def test_text_example_learns_a_periodic_text(tmp_path):
    (tmp_path / "text").write_text("abac" * 3200)
    arguments = "text", "--block-size=4", "--epochs=40"
    output = run_script(EXAMPLES / "circuits_text.py", *arguments, directory=tmp_path)
    # A bigram model scores 0.5.
    assert float(re.search(r"([\d.]+) test bits", output)[1]) < 0.1


@pytest.mark.parametrize("package", ["fnlib", "fnlib_torch"])
@pytest.mark.slow
def test_docstring_examples_pass(package):
    if package == "fnlib_torch":
        skip_if_dependency_is_missing("import torch\nimport openfold3")
    modules = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    names = [module.name for module in modules if not module.name.endswith("__main__")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_api_reference_is_up_to_date():
    pytest.importorskip("torch")
    generator = runpy.run_path(str(ROOT / "docs" / "tools" / "reference.py"))
    assert generator["OUTPUT_PATH"].read_text() == generator["format_page"](), "Run `make docs`."
