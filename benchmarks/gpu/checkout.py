"""Make a checkout importable with its metadata, without a build tool or a network."""

import os
import sys
import tomllib
from pathlib import Path

from benchmarks.harness.process_pool import REPOSITORY_ROOT


def make_importable(metadata_directory: Path) -> None:
    """Add the packages to the import path, and write their metadata to `metadata_directory`."""
    settings = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    project, wheel = settings["project"], settings["tool"]["hatch"]["build"]["targets"]["wheel"]
    dist_info = metadata_directory / f"{project['name']}-{project['version']}.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    with (dist_info / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in points.items()), sep="\n", file=file)
    paths = [
        str(metadata_directory),
        *(str((REPOSITORY_ROOT / package).parent) for package in wheel["packages"]),
    ]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
