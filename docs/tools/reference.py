"""Write docs/api.md from the public names and their docstrings. Requires torch."""

import enum
import importlib
import inspect
from pathlib import Path

OUTPUT_PATH = Path(__file__).parents[1] / "api.md"
GUIDES = {
    "fnlib.circuits": "circuits/index.md",
    "fnlib.circuits.sklearn": "circuits/tables.md",
    "fnlib.chunking": "chunking.md",
    "fnlib.layers": "layers.md",
    "fnlib.fusion": "fusion.md",
    "fnlib.bisector": "bisector.md",
    "fnlib.tuning": "tuning.md",
    "fnlib_torch": "torch.md",
}
INTRODUCTION = """# API reference

Every public name, with its arguments. `help(name)` has the whole docstring, and each package's
guide has examples. `make docs` writes this page.
"""


def format_signature(value):
    if not callable(value) or inspect.isabstract(value):
        return ""
    if inspect.isclass(value) and issubclass(value, (Exception, enum.Enum, dict)):
        return ""
    parameters = [
        p.replace(annotation=p.empty, default=p.default if is_literal_default(p.default) else ...)
        for p in inspect.signature(value).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def is_literal_default(default):
    return default is inspect.Parameter.empty or isinstance(
        default, str | int | float | tuple | None
    )


def format_entry(name, value):
    summary = " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split())
    is_generated = summary.startswith(f"{name}(")
    return f"- `{name}{format_signature(value)}`" + (
        "" if is_generated or not summary else f"<br>{summary}"
    )


def format_page():
    sections = [INTRODUCTION]
    for package, guide in GUIDES.items():
        module = importlib.import_module(package)
        entries = (
            format_entry(name, getattr(module, name))
            for name in sorted(module.__all__, key=str.lower)
        )
        sections.append(f"## [`{package}`]({guide})\n\n" + "\n".join(entries) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(format_page())
