"""python -m crossdock bench."""

import json

import pytest
from crossdock.bench import command
from crossdock.bench.report import ADAPTER, OURS, Row
from programs import output_of, python

SMALL = ["--ranks", "2", "--hidden", "64", "--experts", "8", "--top-k", "2", "--peers", "Gloo", "all-to-all"]


def bench(folder, device, *arguments):
    return output_of(python("-m", "crossdock", "bench", "--device", device, *SMALL, *arguments, cwd=folder))


def test_every_operation_is_checked_and_compared(tmp_path, device):
    assert "x)" in bench(tmp_path, device, "--sizes", "1 kib", "--tokens", "3", "--json", "a b.json")
    rows = json.loads((tmp_path / "a b.json").read_text())["rows"]
    assert len({row["operation"] for row in rows}) == (34 if device == "cuda" else 33)
    assert all(row["microseconds"][OURS] > 0 and not row["wrong"] for row in rows)


def test_a_sweep_gives_a_table_json_and_plots(tmp_path, device):
    pytest.importorskip("matplotlib")
    sweep = [
        "--sizes",
        "4..13",
        "--tokens",
        "2",
        "--dtype",
        "INT8",
        "--misaligned",
        "--routing",
        "skewed",
        "one-rank",
    ]
    bench(tmp_path, device, "--ops", "all_reduce", "combine", *sweep, "--report", "new/a report")
    folder = tmp_path / "new/a report"
    rows = json.loads((folder / "report.json").read_text())["rows"]
    assert {row["amount"] for row in rows if row["operation"] == "all_reduce"} == {4, 8, 13}
    assert all(row["floor"] > 0 and not row["wrong"] for row in rows)
    table = (folder / "report.md").read_text()
    assert table.count("\n| ") == len(rows) + 2 and "| combine | 2 tokens, one-rank |" in table
    for name in ("bytes.png", "tokens.png"):
        assert f"({name})" in table and (folder / name).read_bytes().startswith(b"\x89PNG")


def test_a_run_that_fails_keeps_what_it_has_measured(tmp_path):
    arguments = ["--ranks", "1", "--ops", "all_reduce", "--sizes", "4", "1000000GiB", "--json", "a.json"]
    assert python("-m", "crossdock", "bench", "--device", "cpu", *arguments, cwd=tmp_path).returncode != 0
    report = json.loads((tmp_path / "a.json").read_text())
    assert {row["amount"] for row in report["rows"]} == {4} and "ended early" in report["notes"][-1]


def test_the_lead_is_over_the_best_peer_that_was_right():
    times = {OURS: 10, ADAPTER: 1, "wrong": 2, "best": 5, "slow": 90}
    assert Row("any", microseconds=times, wrong=["wrong"]).lead == 0.5
    assert Row("any", microseconds=times, wrong=[OURS]).lead is None


def test_ranges_double_up_to_their_end():
    assert command.sizes("1k .. 4 KiB") == [1024, 2048, 4096] and command.counts("7") == [7]
    for text in ("8..4", "1..2..4", "..4", "0..4"):
        with pytest.raises(ValueError):
            command.counts(text)
