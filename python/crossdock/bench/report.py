"""The results, as lines while they arrive, and afterwards as JSON and a table."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch.distributed as dist

OURS = "Crossdock"
ADAPTER = "its deep_ep"


def describe_amount(amount: int, unit: str) -> str:
    if unit != "bytes":
        return f"{amount} {unit if amount != 1 else unit.removesuffix('s')}"
    power = max(power for power in range(4) if amount % 1024**power == 0) if amount else 0
    return f"{amount // 1024**power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


@dataclass
class Row:
    operation: str
    amount: int | None = None
    unit: str = "bytes"
    variant: str = ""
    microseconds: dict[str, float] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)
    floor: float | None = None

    @property
    def case(self) -> str:
        amount = "" if self.amount is None else describe_amount(self.amount, self.unit)
        return ", ".join(filter(None, [amount, self.variant]))

    @property
    def lead(self) -> float | None:
        """The best peer's time over Crossdock's."""
        peers = [time for name, time in self.microseconds.items() if name not in (OURS, ADAPTER, *self.wrong)]
        return min(peers) / self.microseconds[OURS] if peers and OURS not in self.wrong else None

    def cell(self, name: str) -> str:
        if name in self.wrong:
            return "WRONG RESULT"
        if name not in self.microseconds:
            return ""
        time = self.microseconds[name]
        return f"{time:,.1f}" + (f" ({time / self.microseconds[OURS]:.2f}x)" if name != OURS else "")

    def describe(self) -> str:
        cells = [f"{name} {self.cell(name):>{10 if name == OURS else 18}}" for name in self.microseconds]
        cells += [] if self.floor is None else [f"floor {self.floor:,.1f}"]
        return f"{self.operation:<26}{self.case:<42}{'   '.join(cells)}"


class Report:
    """Prints on rank 0 as results arrive."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.rows: list[Row] = []

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._print(text)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._print(row.describe())

    def conclude(self) -> None:
        if leads := {f"{row.operation} {row.case}".strip(): row.lead for row in self.rows if row.lead}:
            worst = min(leads, key=leads.__getitem__)
            self.note(
                f"Of {len(leads)} cases with a peer, Crossdock is at least twice as fast as the best in "
                f"{sum(lead >= 2 for lead in leads.values())}, and slower in "
                f"{sum(lead < 1 for lead in leads.values())}. The worst is {worst}, at {leads[worst]:.2f}x."
            )

    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.microseconds))

    def save_json(self, path: Path) -> None:
        rows = [{**asdict(row), "case": row.case} for row in self.rows]
        path.write_text(json.dumps({"notes": self.notes, "rows": rows}, indent=1))

    def save_table(self, path: Path, pictures: list[Path]) -> None:
        head = ["Operation", "Case", *self.contenders(), "Floor", "Lead"]
        lines = [head, ["---"] * len(head)]
        for row in self.rows:
            floor = "" if row.floor is None else f"{row.floor:,.1f}"
            lead = "" if row.lead is None else f"{row.lead:.2f}x" + " **slower**" * (row.lead < 1)
            lines.append([row.operation, row.case, *map(row.cell, self.contenders()), floor, lead])
        # A note may quote a peer's message.
        notes = "\n".join(f"    {line}" for note in self.notes for line in note.splitlines())
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        images = [f"![{picture.stem}]({picture.name})" for picture in pictures]
        path.write_text("\n\n".join(["# Crossdock benchmark", notes, table, *images]) + "\n")

    @staticmethod
    def _print(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)
