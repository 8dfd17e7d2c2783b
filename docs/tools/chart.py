"""Draw docs/benchmarks/ratios.svg from the "Ratio" columns of the tables in that directory."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
TICKS = [0.25, 0.5, 1, 2, 4, 10, 30, 100, 300]


def parse_ratios(page):
    """Yield the first ratio of each table row in `page`, except for rows that are means."""
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.MULTILINE):
        header, _, *rows = (
            [cell.strip(" *") for cell in line.split("|")] for line in table.splitlines()
        )
        columns = [index for index, title in enumerate(header) if title.startswith("Ratio")]
        for row in rows if columns else ():
            if (match := re.match(r"\d+(\.\d+)?", row[columns[0]])) and "mean" not in row[1]:
                yield float(match[0])


def main():
    ratios_by_suite = {
        page.stem.replace("_", " "): ratios
        for page in sorted(BENCHMARK_DIRECTORY.glob("*.md"))
        if (ratios := list(parse_ratios(page)))
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    height = 0.9 + 0.35 * len(ratios_by_suite)
    figure, axes = plt.subplots(figsize=(8, height), layout="constrained")
    for ratio, linestyle in [(1, "-"), (2, ":")]:
        axes.axvline(ratio, color="0.5", linestyle=linestyle, zorder=0)
    for suite, ratios in ratios_by_suite.items():
        axes.scatter(ratios, [suite] * len(ratios), color="C0", alpha=0.6)
    axes.set(xscale="log", xlabel="peer time / fnlib time, one dot per case")
    axes.set_xticks(TICKS, list(map(str, TICKS)))
    axes.invert_yaxis()
    figure.savefig(BENCHMARK_DIRECTORY / "ratios.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
