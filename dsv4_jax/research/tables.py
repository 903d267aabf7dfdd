"""Formats tables of text for a terminal."""

Table = list[list[str]]  # the first row is its heading


def as_lines(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = (
        "   ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in table
    )
    return "\n".join(line.rstrip() for line in lines)


def share(value: float | None) -> str:
    """Formats a fraction as a percentage, and never rounds it to 0% or 100%."""
    if value is None:
        return "-"
    return f"{value:.0%}" if value in (0, 1) else f"{min(max(value, 1e-4), 1 - 1e-4):.2%}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2e}" if value else "0"
