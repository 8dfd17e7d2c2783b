"""Plain-text formatting for reports."""

from collections.abc import Container, Sequence


def format_table(rows: Sequence[Sequence[str]], right_aligned: Container[int] = ()) -> str:
    """Format `rows` as aligned columns. `right_aligned` holds the indices of numeric columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def format_row(row: Sequence[str]) -> str:
        cells = (
            cell.rjust(width) if index in right_aligned else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        return "  ".join(cells).rstrip()

    return "\n".join(map(format_row, rows))
