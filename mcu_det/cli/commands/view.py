"""The `mcu-det view` command."""

import contextlib
from pathlib import Path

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
from mcu_det.cli.firmware_options import (
    board_option,
    check_mutually_exclusive,
    describe_option,
    port_option,
    sim_option,
)

_HELP = "Show live detections in a browser, from the board's camera, an uploaded image or a webcam."


@click.command("view", help=_HELP)
@port_option
@sim_option
@video_option
@sensor_option
@board_option
@click.option("--model", metavar="MODEL", help="If --port is a running Renode, its model, for the estimated times.")
@describe_option
@add_tracking_options
@click.option("--application", metavar="FILE.toml", help="The board's application, for saving the lines that you draw.")
@click.option("--record", type=Path, metavar="FILE", help="Record all events and images to a new file.")
@click.option("--replay", type=Path, metavar="FILE", help="Replay a recording.")
@click.option(
    "--http-port", type=click.IntRange(0, 65535), default=0, help="HTTP server port.  [default: any free port]"
)
@click.option("--no-browser", is_flag=True, help="Print the URL without opening a browser.")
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
    application: str | None,
    record: Path | None,
    replay: Path | None,
    http_port: int,
    no_browser: bool,
) -> None:
    check_mutually_exclusive(port=port, sim=sim, replay=replay)
    check_mutually_exclusive(application=application, model=model, sim=sim, replay=replay)
    check_mutually_exclusive(record=record, replay=replay)
    check_required_option("sim or --model", sim or model, track=track, line=lines)
    check_simulation_options(sim, board, video, sensor)
    import threading
    import webbrowser

    from mcu_det.models import load_model
    from mcu_det.viewer.view import view_board, view_recording, view_renode_port, view_simulation

    def announce_url(url: str) -> None:
        click.echo(url)
        click.echo("Open this URL in a browser. Press Ctrl-C to stop.", err=True)
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    with contextlib.suppress(KeyboardInterrupt):
        if replay:
            view_recording(replay, announce_url, http_port)
        elif sim:
            loaded_model = load_tracked_model(sim, describe, track, lines)
            view_simulation(loaded_model, board, announce_url, http_port, record, video, sensor)
        elif model:
            loaded_model = load_tracked_model(model, describe, track, lines)
            view_renode_port(port, loaded_model, board, announce_url, http_port, record)
        else:
            view_board(port, announce_url, http_port, record, load_model(application) if application else None)
