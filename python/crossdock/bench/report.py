import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch.distributed as dist

OURS = "Crossdock"


@dataclass
class Row:
    operation: str
    case: str
    microseconds: dict[str, float] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)

    def describe(self) -> str:
        def cell(name: str, time: float) -> str:
            if name in self.wrong:
                return f"{name} WRONG RESULT"
            ratio = f" ({time / self.microseconds[OURS]:.2f}x)" if name != OURS else ""
            return f"{name} {time:9,.1f}{ratio}"

        cells = "   ".join(cell(name, time) for name, time in self.microseconds.items())
        return f"{self.operation:<26}{self.case:<34}{cells}"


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

    def save(self, path: Path) -> None:
        if dist.get_rank() == 0:
            path.write_text(
                json.dumps({"notes": self.notes, "rows": [asdict(row) for row in self.rows]}, indent=1)
            )

    @staticmethod
    def _print(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)
