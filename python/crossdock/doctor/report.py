"""Findings, and the one report that all ranks' findings make."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "remark", "problem"]
    topic: str
    text: str
    fix: str | None = None


def name_ranks(ranks: list[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"ranks {spans}" if ranks[1:] else f"rank {spans}"


class Report:
    def __init__(self, findings_by_rank: Mapping[int, Iterable[Finding]]) -> None:
        self.examined = sorted(findings_by_rank)
        ranks_of: dict[Finding, list[int]] = {}
        for rank in self.examined:
            for finding in dict.fromkeys(findings_by_rank[rank]):
                ranks_of.setdefault(finding, []).append(rank)
        topics = [finding.topic for finding in ranks_of]
        self.rows = sorted(ranks_of.items(), key=lambda row: topics.index(row[0].topic))
        self.problems = sum(finding.level == "problem" for finding in ranks_of)

    def as_json(self) -> str:
        findings = [{**finding._asdict(), "ranks": ranks} for finding, ranks in self.rows]
        return json.dumps({"ok": not self.problems, "ranks": self.examined, "findings": findings}, indent=2)

    def as_text(self) -> str:
        lines = []
        for finding, ranks in self.rows:
            where = "" if ranks == self.examined else f" [{name_ranks(ranks)}]"
            lines.append(f"{finding.level:8}{finding.topic:10}{finding.text}{where}")
            if finding.fix:
                lines.append(f"{'':18}Fix: {finding.fix}")
        verdict = f"{self.problems or 'no'} problem{'' if self.problems == 1 else 's'}"
        return "\n".join([*lines, f"Examined {name_ranks(self.examined)}: {verdict}."])
