"""The options that configure the firmware's camera, and those that select a simulated one."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from mcu_det.boards import Board
from mcu_det.camera_config import SENSOR_MODES, CameraConfig, SensorSettings

_SIZES = {f"{size[0]}x{size[1]}": size for modes in SENSOR_MODES.values() for size, _ in modes}
_FLAG_SETTINGS = {name.replace("_", "-") for name, value in SensorSettings()._asdict().items() if value is False}
_INTEGER_SETTING_LIMITS = {"settle-count": 64, "pclk-period": 255}
_SETTING_SYNTAX = ", ".join([*sorted(_FLAG_SETTINGS), *(f"{name}=N" for name in _INTEGER_SETTING_LIMITS)])

sensor_option = click.option(
    "--sensor",
    type=click.Choice(list(SENSOR_MODES), case_sensitive=False),
    help="The simulated sensor.  [default: the one that the board comes with]",
)
video_option = click.option(
    "--video", type=Path, metavar="FILE", help="With --sim, show this video to the simulated camera, in a loop."
)


def _parse_settings(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> SensorSettings:
    fields: dict[str, Any] = {}
    for entry in (entry.strip() for value in values for entry in value.split(",")):
        name, _, text = entry.partition("=")
        if entry in _FLAG_SETTINGS:
            fields[name.replace("-", "_")] = True
        elif limit := _INTEGER_SETTING_LIMITS.get(name):
            try:
                number = int(text, 0)
            except ValueError:
                number = 0
            if not 1 <= number <= limit:
                raise click.BadParameter(f"{entry!r}: {name} must be an integer from 1 to {limit}")
            fields[name.replace("-", "_")] = number
        else:
            raise click.BadParameter(f"{entry!r} is not one of {_SETTING_SYNTAX}")
    return SensorSettings(**fields)


def add_camera_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the camera options to `command`, which receives their values as the `camera` of its `board` argument."""

    @click.option(
        "--camera-size",
        type=click.Choice(list(_SIZES)),
        help="Frame size.  [default: 640x480 if an application needs it, else 320x240]",
    )
    @click.option("--camera-fps", type=click.Choice([30, 60]), default=30, show_default=True, help="Sensor frame rate.")
    @click.option(
        "--camera-set",
        "camera_settings",
        multiple=True,
        metavar="SETTING,...",
        callback=_parse_settings,
        help=f"Sensor settings: {_SETTING_SYNTAX}.",
    )
    @click.option(
        "--no-camera", is_flag=True, help="Run on the built-in image, and leave the frame memory to the model."
    )
    @functools.wraps(command)
    def run_with_camera(
        board: Board,
        camera_size: str | None,
        camera_fps: int,
        camera_settings: SensorSettings,
        no_camera: bool,
        **arguments: Any,
    ) -> None:
        camera = CameraConfig(not no_camera, _SIZES[camera_size] if camera_size else None, camera_fps, camera_settings)
        camera.check_port(board.camera_port)
        project_frame_size = None if camera_size else board.project_frame_size
        command(board=replace(board, camera=camera, project_frame_size=project_frame_size), **arguments)

    return run_with_camera


def check_required_option(required_name: str, is_specified: object, **dependent_options: object) -> None:
    """Raise a usage error if any of `dependent_options` is set although the option `required_name` is not."""
    for name, value in dependent_options.items():
        if value and not is_specified:
            raise click.UsageError(f"--{name} requires --{required_name}")


def check_simulation_options(sim: str | None, board: Board, video: Path | None, sensor: str | None) -> None:
    """Validate the camera options of a command that can also run on a board, whose camera is set by `flash`."""
    check_required_option("sim", sim, video=video)
    check_required_option("video", video, sensor=sensor)
    if not sim and board.camera != CameraConfig():
        raise click.UsageError("the camera options require --sim; pass them to `mcu-det flash` for a board")
