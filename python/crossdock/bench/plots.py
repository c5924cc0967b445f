"""Time against size, with a panel for each operation."""

from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from crossdock.bench.report import Report, Row, describe_amount

COLUMNS = 4


def _draw(axes: Axes, rows: list[Row], contenders: list[str]) -> None:
    rows = sorted(rows, key=lambda row: row.amount or 0)
    for colour, name in enumerate(contenders):
        timed = [row for row in rows if name in row.microseconds and name not in row.wrong]
        if points := [(row.amount, row.microseconds[name]) for row in timed]:
            axes.loglog(*zip(*points, strict=True), ".-", color=f"C{colour}", label=name)
    if floors := [(row.amount, row.floor) for row in rows if row.floor]:
        axes.loglog(*zip(*floors, strict=True), "k.:", label="floor")
    ticks = [row.amount or 0 for row in rows[:: -(-len(rows) // 5)]]
    axes.set_xticks(ticks, [describe_amount(tick, rows[0].unit) for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set(title=", ".join(filter(None, [rows[0].operation, rows[0].variant])), ylabel="microseconds")
    axes.grid(alpha=0.3)
    axes.legend()


def save_plots(report: Report, folder: Path) -> list[Path]:
    """A picture for the operations that are measured in bytes, and one for those in tokens."""
    pictures: dict[Path, dict[tuple[str, str], list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in report.rows:
        if row.amount:
            pictures[folder / f"{row.unit}.png"][row.operation, row.variant].append(row)
    for path, panels in pictures.items():
        columns = min(COLUMNS, len(panels))
        lines = -(-len(panels) // columns)
        figure = Figure((4.5 * columns, 3.2 * lines), layout="constrained")
        for number, rows in enumerate(panels.values(), 1):
            _draw(figure.add_subplot(lines, columns, number), rows, report.contenders())
        figure.savefig(path, dpi=80)
    return list(pictures)
