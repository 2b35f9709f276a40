"""Figures from several rounds, printed as medians with their spread."""

from dataclasses import dataclass, field
from statistics import median


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def summary(samples: list[float]) -> str:
    """The median, and half of the range as a share of it."""
    middle = median(samples)
    spread = (max(samples) - min(samples)) / 2 / middle if middle else 0
    return number(middle) + (f" ±{spread:.0%}" if len(samples) > 1 else "")


@dataclass
class Table:
    title: str
    ratios: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of columns, the first to be divided by the second within each round."""
    rows: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def add(self, row: str, column: str, value: float) -> None:
        self.rows.setdefault(row, {}).setdefault(column, []).append(value)

    def __str__(self) -> str:
        lines = []
        for row, cells in self.rows.items():
            line = {"": row} | {column: summary(samples) for column, samples in cells.items()}
            for upper, lower in self.ratios:
                if upper in cells and lower in cells:
                    pairs = zip(cells[upper], cells[lower], strict=True)
                    line[f"{upper} / {lower}"] = summary([a / b for a, b in pairs])
            lines.append(line)
        if not lines:
            return ""
        columns = {column: column for line in lines for column in line}
        lines.insert(0, columns)
        widths = {column: max(len(line.get(column, "")) for line in lines) for column in columns}
        text = [self.title]
        for line in lines:
            figures = (line.get(column, "").rjust(widths[column]) for column in columns if column)
            text.append("  ".join([line[""].ljust(widths[""]), *figures]))
        return "\n".join(text) + "\n\n"
