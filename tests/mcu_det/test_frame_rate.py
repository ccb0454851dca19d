import csv
import json

import pytest

from mcu_det.boards import DEFAULT_BOARD
from mcu_det.profiling.estimate import profile
from tests.support.command_line import run_cli


def test_reports_measured_times_as_json_and_csv(fake_board, patch_model_file, tmp_path):
    port, csv_path = fake_board.start_device(inference_microseconds=20_000, true_speed=1), tmp_path / "times.csv"
    options = ["--seconds", 1, "--layers", "--model", patch_model_file, "--min", 1, "--json", "--csv", csv_path]
    rate = json.loads(run_cli("fps", "--port", port, *options).stdout)
    times = rate["milliseconds"]
    assert (rate["timing"], rate["frame_size"], rate["damaged_packets"]) == ("measured", [64, 48], 0)
    assert (
        20
        <= times["inference"]["median"]
        <= times["frame"]["median"]
        <= times["frame"]["p95"]
        <= times["frame"]["worst"]
    )
    assert rate["fps"] == pytest.approx(1000 / times["frame"]["median"])
    assert rate["clock_hz"] == pytest.approx(600e6, rel=0.05)
    assert rate["layers"][0]["measured"] >= 20_000 * 600 > rate["layers"][0]["estimated"] > 0
    rows = list(csv.DictReader(csv_path.read_text().splitlines()))
    assert len(rows) == rate["frames"]
    assert all(float(row["inference_ms"]) >= 20 for row in rows)


def test_rate_below_minimum_fails_and_reports_slowdowns(fake_board):
    port = fake_board.start_device(inference_microseconds=20_000, clock_failure="locking the ARM PLL")
    process = run_cli("fps", "--port", port, "--seconds", 0, "--min", 51, expected_exit_code=1)
    assert "measured by the board's timer" in process.stdout
    for message in ("timed out locking the ARM PLL", "a cache is off", "is below 51"):
        assert message in process.stderr


def test_simulated_times_are_labeled_as_estimates(patch_model_file, patch_model):
    text = run_cli("fps", "--sim", patch_model_file, "--layers").stdout
    assert text.startswith(f"{profile(patch_model, DEFAULT_BOARD).estimated_fps:.1f} fps, estimated, not measured")
    assert "measured" not in text.split("\n", 1)[1]
    assert "instructions" in text


def test_view_shows_no_estimate_for_a_board(fake_board, patch_model_file):
    arguments = ("--port", fake_board.start_device(), "--model", patch_model_file, "--no-browser")
    assert "omit it for a board" in run_cli("view", *arguments, expected_exit_code=2).stderr
