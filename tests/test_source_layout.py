"""Rules for the source tree that import-linter and ruff cannot express."""

import ast
import collections
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(directory.parent).with_suffix("").parts): ast.parse(path.read_text())
    for directory in (ROOT / "fnlib", ROOT / "adapters" / "fnlib_torch")
    for path in directory.rglob("*.py")
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def get_package(module):
    parts = module.split(".")
    return parts[:2] if parts[0] == "fnlib" else parts[:1]


def list_imports():
    """Yield each importing module with the dotted path of what it imports."""
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, prefix + alias.name) for alias in node.names)


def list_private_definitions(node_type):
    return [
        node.name
        for tree in MODULES.values()
        for node in tree.body
        if isinstance(node, node_type) and is_private(node.name)
    ]


def test_packages_do_not_import_private_names_of_other_packages():
    violations = [
        (module, imported)
        for module, imported in list_imports()
        if imported.startswith("fnlib.")
        and get_package(imported) != get_package(module)
        and any(map(is_private, imported.split(".")[2:]))
    ]
    assert violations == []


def test_private_jax_and_torch_modules_have_one_importer_each():
    importers = {
        (imported.partition(".")[0], module)
        for module, imported in list_imports()
        if imported.startswith(("jax.", "jaxlib.", "torch."))
        and any(map(is_private, imported.split(".")))
    }
    assert importers <= {
        ("jax", "fnlib.jaxprs._jax_internals"),
        ("jaxlib", "fnlib.jaxprs._jax_internals"),
        ("torch", "fnlib_torch._torch_internals"),
    }


def test_directories_have_at_most_20_modules():
    counts = collections.Counter(module.rpartition(".")[0] for module in MODULES)
    assert {directory: count for directory, count in counts.items() if count > 20} == {}


def test_private_class_names_are_unique():
    counts = collections.Counter(list_private_definitions(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_at_most_5_percent_of_private_functions_have_one_word_names():
    names = list_private_definitions(ast.FunctionDef)
    one_word_names = [name for name in names if "_" not in name[1:]]
    assert len(one_word_names) <= 0.05 * len(names), one_word_names
