"""The `mcu-det fps` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mcu_det.boards import Board
from mcu_det.cli.application_options import LinePoints, add_tracking_options, load_tracked_model
from mcu_det.cli.camera_options import (
    add_camera_options,
    check_required_option,
    check_simulation_options,
    sensor_option,
    video_option,
)
from mcu_det.cli.device_connection import open_device
from mcu_det.cli.firmware_options import (
    board_option,
    check_mutually_exclusive,
    describe_option,
    port_option,
    sim_option,
)

if TYPE_CHECKING:
    from mcu_det.frame_rate import FrameRate

_HELP = """\
Measure a board's frame rate with its hardware timer.

With --sim the times come from `profile` and are marked as estimated.
"""


@click.command("fps", help=_HELP)
@port_option
@sim_option
@video_option
@sensor_option
@board_option
@click.option("--model", metavar="MODEL", help="Expected model on the board; provides the estimate for --layers.")
@describe_option
@add_tracking_options
@click.option("--seconds", type=click.FloatRange(0, 86400), default=5, show_default=True, help="Measurement duration.")
@click.option("--layers", is_flag=True, help="Also report measured and estimated cycles per layer.")
@click.option("--min", "min_fps", type=click.FloatRange(0), metavar="FPS", help="Exit with 1 below this rate.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option("--csv", "csv_file", type=Path, metavar="FILE", help="Write per-frame times to this file.")
@add_camera_options
def run_command(
    port: str | None,
    sim: str | None,
    video: Path | None,
    sensor: str | None,
    board: Board,
    model: str | None,
    describe: Path | None,
    track: bool,
    lines: list[LinePoints],
    seconds: float,
    layers: bool,
    min_fps: float | None,
    as_json: bool,
    csv_file: Path | None,
) -> None:
    check_mutually_exclusive(sim=sim, port=port)
    check_mutually_exclusive(sim=sim, model=model)
    check_required_option("sim or --model", sim or model, track=track, line=lines)
    check_simulation_options(sim, board, video, sensor)
    from mcu_det.boards import find_board
    from mcu_det.cli.output_file import OutputFile
    from mcu_det.converters.errors import CheckFailedError
    from mcu_det.frame_rate import measure_frame_rate
    from mcu_det.profiling.estimate import profile
    from mcu_det.support.progress import show_status

    csv_output = csv_file and OutputFile(csv_file, signature="number,timing,")
    name_or_path = sim or model
    loaded_model = load_tracked_model(name_or_path, describe, track, lines) if name_or_path else None
    with open_device(port, loaded_model if sim else None, board, video, sensor) as device:
        if loaded_model and not sim:
            device.manifest.check_model(loaded_model)
        with show_status("Measuring"):
            needs_estimate = device.status.is_emulated or (layers and device.status.can_time_layers)
            is_user_project = board.budget is not None and device.status.camera.source == "external"
            if not (sim or is_user_project):
                board = find_board(device.manifest.board)
            estimate = profile(loaded_model, board) if loaded_model and needs_estimate else None
            rate = measure_frame_rate(device, 0 if sim else seconds, layers=layers, estimate=estimate)

    if csv_output:
        csv_output.write_text(rate.to_csv())
    click.echo(rate.model_dump_json() if as_json else _format_frame_rate(rate))
    if layers and not estimate:
        click.echo("note: specify --model to see the estimate for each layer", err=True)
    for slowdown in rate.slowdowns:
        click.echo(f"warning: {slowdown}", err=True)
    if min_fps is not None and not rate.fps >= min_fps:
        raise CheckFailedError(f"the {rate.timing} frame rate, {rate.fps:.2f} fps, is below {min_fps:g}")


def _format_frame_rate(rate: FrameRate) -> str:
    from mcu_det.converters.text import sanitize_text

    is_measured = rate.timing == "measured"
    timing_note = (
        "measured by the board's timer" if is_measured else "estimated, not measured: Renode is not cycle-accurate"
    )
    is_sensor_limited = rate.camera.source == "sensor" and rate.detector_fps > 1.05 * rate.fps
    lines = [
        f"{rate.fps:.1f} fps, {timing_note}",
        *(
            [f"The sensor limits this; the detector alone would reach {rate.detector_fps:.1f} fps."]
            if is_sensor_limited
            else []
        ),
        *([f"It ran on {rate.camera.format_source()}."] if rate.camera.source == "built-in" else []),
        f"{rate.board}, {rate.engine} engine, {rate.frame_size[0]}x{rate.frame_size[1]} frames",
        "",
        f"{rate.timing + ' ms':14}{'median':>10}{'95 %':>10}{'worst':>10}",
        *(f"{stage:14}{ms.median:10.2f}{ms.p95:10.2f}{ms.worst:10.2f}" for stage, ms in rate.milliseconds.items()),
        "",
        f"clock         {rate.clock_hz / 1e6:.1f} MHz, {'measured against the crystal' if is_measured else 'assumed'}",
        f"caches        {'on' if rate.caches else 'off'}",
        f"placement     {', '.join(f'{section} in {memory}' for section, memory in rate.placement.items())}",
        *(
            [f"camera        {rate.camera.format_source()}", f"captured      {rate.camera.format_counters()}"]
            if rate.camera.source == "sensor"
            else []
        ),
        f"link          {rate.frames} results, {rate.dropped_results} dropped, {rate.damaged_packets} corrupt packets",
    ]
    if rate.layers:
        lines += ["", f"{'measured cycles' if is_measured else 'instructions':>16}{'estimated cycles':>18}  layer"]
        for layer in rate.layers:
            estimated = "" if layer.estimated is None else f"{layer.estimated:,}"
            lines.append(f"{layer.measured if is_measured else layer.instructions:16,}{estimated:>18}  {layer.name}")
    return "\n".join(map(sanitize_text, lines))
