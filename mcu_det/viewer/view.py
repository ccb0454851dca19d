"""Viewer entry points for a board, Renode and a recording. Each runs until interrupted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NoReturn

from mcu_det.boards import Board
from mcu_det.converters.errors import InputError
from mcu_det.converters.model import Model
from mcu_det.frame_rate import get_estimated_microseconds
from mcu_det.link.device import connect
from mcu_det.profiling.estimate import profile
from mcu_det.simulator.camera_input import create_video_camera
from mcu_det.simulator.renode import simulate_model
from mcu_det.support.progress import show_status
from mcu_det.viewer.controls import ViewerControls
from mcu_det.viewer.events import Event
from mcu_det.viewer.line_store import LineStore
from mcu_det.viewer.recording import check_recording, open_recording, replay_recording
from mcu_det.viewer.server import serve_page
from mcu_det.viewer.session import ViewerSession

type UrlCallback = Callable[[str], None]
"""Called with the page URL when the first event is published."""


def view_board(
    port: str | None,
    announce_url: UrlCallback,
    http_port: int = 0,
    recording_path: Path | None = None,
    application: Model | None = None,
) -> NoReturn:
    """`application` is the board's application, into whose file the page saves counting lines."""
    with _open_viewer(announce_url, http_port, recording_path) as (publish_event, controls):
        ViewerSession(publish_event, controls, LineStore(application)).run_with_reconnect(lambda: connect(port))


def view_simulation(
    model: Model,
    board: Board,
    announce_url: UrlCallback,
    http_port: int = 0,
    recording_path: Path | None = None,
    video: Path | None = None,
    sensor: str | None = None,
) -> NoReturn:
    """The simulated camera, by default the board's own `sensor`, sees `video`; without one there is no camera."""
    camera = create_video_camera(model, board, video, sensor) if video else None
    with _open_viewer(announce_url, http_port, recording_path) as (publish_event, controls):
        estimate = _estimate_microseconds(model, board, uses_camera=bool(camera))
        with simulate_model(model, board, camera=camera) as (_, device):
            ViewerSession(publish_event, controls, LineStore(model), estimate).stream_events(device)


def view_renode_port(
    port: str | None,
    model: Model,
    board: Board,
    announce_url: UrlCallback,
    http_port: int = 0,
    recording_path: Path | None = None,
) -> NoReturn:
    """View a Renode that is already running `model` and serves its UART on `port`, with the estimate for `board`."""
    with _open_viewer(announce_url, http_port, recording_path) as (publish_event, controls):
        estimate = _estimate_microseconds(model, board, uses_camera=False)
        with connect(port) as device:
            device.manifest.check_model(model)
            if not device.status.is_emulated:
                raise InputError("--model gives the estimate for Renode; omit it for a board, which times itself")
            ViewerSession(publish_event, controls, LineStore(model), estimate).stream_events(device)


def _estimate_microseconds(model: Model, board: Board, *, uses_camera: bool) -> dict[str, float]:
    with show_status("Estimating the frame rate"):
        return get_estimated_microseconds(profile(model, board), board.core_hz, uses_camera=uses_camera)


def view_recording(recording_path: Path, announce_url: UrlCallback, http_port: int = 0) -> NoReturn:
    with show_status("Reading the recording"):
        check_recording(recording_path)
    with _open_viewer(announce_url, http_port, None) as (publish_event, _):
        replay_recording(recording_path, publish_event)


@contextmanager
def _open_viewer(
    announce_url: UrlCallback, http_port: int, recording_path: Path | None
) -> Iterator[tuple[Callable[[Event], None], ViewerControls]]:
    with (
        open_recording(recording_path) if recording_path else nullcontext() as record_event,
        serve_page(http_port, record_event) as page_server,
    ):
        is_announced = False

        def publish_event(event: Event) -> None:
            nonlocal is_announced
            page_server.publish_event(event)
            if not is_announced:
                is_announced = True
                announce_url(page_server.url)

        yield publish_event, page_server.controls
