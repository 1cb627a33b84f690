import csv
import json

import pytest
from click.testing import CliRunner

from shbjax._cli import main
from shbjax._experiments import trials
from shbjax._experiments.heavy_ball_paper import FIGURES, best_step_size

SMALL = "compare --num-blocks 2 --block-size 20 --steps 30"


def invoke(command, out, code=0):
    result = CliRunner().invoke(main, [*command.split(), "--out", str(out)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_compare_runs_the_seven_methods(tmp_path):
    text = invoke(f"{SMALL} --step-size 1e-4 --radius 0.01", tmp_path)
    final = {r["method"]: float(r["gap"]) for r in rows(tmp_path / "compare.csv")}
    assert list(final) == list(trials.METHODS)
    assert final["SHB"] < final["SGD"]
    assert f"{final['SHB']:.5g}" in text
    assert "7/7" in text
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "settings.json").read_text())["rate"] == 0.2


@pytest.mark.parametrize(
    ("options", "diverged"),
    [
        ("--problem j3 --gradient noisy --step-size 1e3", "3/3"),
        ("--problem J2 --gradient spsa-block --dtype float64 --rate 1", "0/3"),
        ("--radius 1e-12", "too small for float32"),
    ],
)
def test_compare_with_seeds_and_devices(tmp_path, options, diverged):
    assert diverged in invoke(f"{SMALL} --methods shb --seeds 3 --devices 2 {options}", tmp_path)
    assert {row["seed"] for row in rows(tmp_path / "compare.csv")} == {"0", "1", "2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rate 20", "0.2 for 20%"),
        ("--methods SHB,Lion", "'Lion' is not one of"),
        ("--devices 9", "at most 4"),
        ("--gradient exact --snr-db 3", "needs --gradient noisy"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, options, message):
    assert message in invoke(f"compare {options}", tmp_path / "out", code=2)
    assert not (tmp_path / "out").exists()


def test_the_heavy_ball_reproduction_runs_and_resumes(tmp_path):
    command = "reproduce heavy-ball --quick --problems J1 --methods SHB --seeds 1"
    invoke(command, tmp_path)
    summary = rows(tmp_path / "summary.csv")
    assert {row["figure"] for row in summary} == set(FIGURES)
    assert all((tmp_path / f"{n}.{kind}").exists() for n in FIGURES for kind in ("png", "csv"))
    tuned = [float(row["final"]) for row in summary if row["figure"] == "best_step_size"]
    assert max(tuned) < float(summary[0]["final"])

    saved = {path: path.stat().st_mtime_ns for path in (tmp_path / "checkpoints").iterdir()}
    lost = next(iter(saved))
    lost.unlink()
    invoke(command, tmp_path)
    assert [path for path in saved if path.stat().st_mtime_ns != saved[path]] == [lost]
    assert rows(tmp_path / "summary.csv") == summary


@pytest.mark.parametrize("guess", [1e-7, 1e-3, 10.0])
def test_the_step_size_search(guess):
    def gap(size):
        return float("inf") if size > 0.05 else (size - 0.01) ** 2

    assert best_step_size(gap, guess) == 0.01
