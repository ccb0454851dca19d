"""The camera drivers against the Renode models, from the flash image to the boxes."""

import contextlib
import json
import time
from dataclasses import replace

import numpy as np
import pytest

from mcu_det.boards import BOARDS, KIB, MemoryBudget
from mcu_det.building.firmware import build_firmware
from mcu_det.camera_config import VGA, CameraConfig, SensorSettings
from mcu_det.link.errors import LinkError
from mcu_det.link.reports import FrameResult
from mcu_det.predict import Predictor
from mcu_det.selftest.checks import check_camera
from mcu_det.simulator.camera import COLOR_BARS, LockstepScene, StillScene, VideoScene
from mcu_det.simulator.camera_input import CameraInput, create_camera
from mcu_det.simulator.renode import start_renode
from mcu_det.video import VideoFrame, read_video
from tests.support.command_line import run_cli
from tests.support.fake_board import assert_same_boxes, generate_patch_image
from tests.support.firmware_faults import edit_source
from tests.support.videos import write_video

RT1060, RT1170 = BOARDS["rt1060"], BOARDS["rt1170"]
CLIP_FRAME_COUNT, CLIP_FRAME_RATE = 8, 7
TIMEOUT_SECONDS = 300


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    frames = [generate_patch_image(seed) for seed in range(CLIP_FRAME_COUNT)]
    milliseconds = [1000 * index // CLIP_FRAME_RATE for index in range(CLIP_FRAME_COUNT)]
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", frames, milliseconds=milliseconds)


@contextlib.contextmanager
def boot_with_camera(model, board, scene, sensor=None):
    camera = create_camera(model, board, scene, sensor)
    with (
        start_renode(board) as simulation,
        simulation.attach_camera(camera),
        simulation.run_firmware(build_firmware(model, board)) as device,
    ):
        yield simulation, device, camera


def decode_frame_buffer(data, request):
    """Return the RGB pixels in `data`, with no code in common with the encoder."""
    if request.pixel_format == "xrgb8888":
        return np.frombuffer(data, np.uint8).reshape(request.height, request.width, 4)[..., 2::-1]
    words = np.frombuffer(data, "<u2").reshape(request.height, request.width).astype(int)
    red, green, blue = words >> 11, words >> 5 & 63, words & 31
    return np.dstack([red << 3 | red >> 2, green << 2 | green >> 4, blue << 3 | blue >> 2]).astype(np.uint8)


def collect_results(device, count):
    results, deadline = [], time.monotonic() + TIMEOUT_SECONDS
    while len(results) < count:
        assert time.monotonic() < deadline
        results += [report for report in device.poll_reports() if isinstance(report, FrameResult)]
    return results


def poll_until(device, condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition(device.status.camera):
        assert time.monotonic() < deadline
        device.poll_reports()


def assert_frame_matches_host(model, device, camera, frame):
    """Expose `frame`, and compare the chip's boxes with the host's for the bytes that the sensor delivered."""
    device.start_camera()
    camera.scene.present_frame(frame)
    [result] = collect_results(device, 1)
    pixels = decode_frame_buffer(camera.render_frame(frame.pixels, camera.last_request), camera.last_request)
    expected = Predictor(model).predict(np.ascontiguousarray(pixels))
    assert expected
    assert_same_boxes(result.detections, expected)
    assert result.capture_microseconds == round(frame.seconds * 1e6)
    return pixels


@pytest.mark.parametrize(
    ("board", "sensor"),
    [(RT1060, "mt9m114"), (RT1060, "ov7725"), (RT1170, "ov5640")],
    ids=["mt9m114", "ov7725", "ov5640"],
)
def test_clip_matches_host_despite_capture_errors(patch_model, clip_path, board, sensor):
    with boot_with_camera(patch_model, board, LockstepScene(), sensor) as (simulation, device, camera):
        assert device.status.camera.format_source() == f"{sensor.upper()}, 320x240 at 30 fps, 2 frame buffers in OCRAM"
        simulation.set_camera_faults("overflow@1", "both-done-flags@3", "bus-error@6", "short-frame@7")
        for frame in read_video(clip_path):
            camera.repeat_low_bits = frame.index % 2 == 1
            upright = assert_frame_matches_host(patch_model, device, camera, frame)
        assert camera.last_request.frame_rate == 30
        device.pause_camera()
        status = device.status.camera
        assert (status.frame_count, status.dropped_count, status.timeout_count) == (CLIP_FRAME_COUNT, 0, 0)
        assert (status.overflow_count, status.error_count) == (1, 3)

        image = generate_patch_image(20)  # the upload buffer aliases the frame buffers
        assert_same_boxes(device.detect(image).detections, Predictor(patch_model).predict(image))
        for settings, expected in (
            ({"mirror": True}, upright[:, ::-1]),
            ({"mirror": False, "flip": True}, upright[::-1]),
            ({"test_pattern": True}, np.tile(COLOR_BARS.repeat(40, axis=0), (240, 1, 1))),
        ):
            assert device.configure_camera(**settings).source == "sensor"
            np.testing.assert_array_equal(assert_frame_matches_host(patch_model, device, camera, frame), expected)


def test_start_up_faults_fall_back_to_built_in_image(patch_model, clip_path):
    failures = {
        "missing-sensor": "no sensor responds",
        "wrong-id": "MT9M114's I2C address has the ID 0xDB81",
        "stuck-handshake": "did not complete a state change (register 0x0080)",
        "stuck-bus": "I2C bus is stuck",
        "stuck-fifo": "camera interface timed out",
        "no-frames": "sends no frames",
    }
    with boot_with_camera(patch_model, RT1060, VideoScene(clip_path)) as (simulation, device, _):
        for index, (fault, message) in enumerate(failures.items()):
            simulation.set_camera_faults(fault)
            device.configure_camera(mirror=index % 2 == 0)  # any change initializes the sensor again
            device.start_camera()
            poll_until(device, lambda status: status.source == "built-in")
            assert message in device.status.camera.failure
            assert collect_results(device, 1)[0].size == (320, 240)
            device.pause_camera()

        simulation.set_camera_faults()
        assert device.configure_camera(mirror=True).source == "sensor"
        device.start_camera()
        collect_results(device, 1)
        # A sensor that has worked is initialized again, and is never replaced by the built-in image.
        timeout_count = device.status.camera.timeout_count
        simulation.set_camera_faults("no-frames", "missing-sensor")
        poll_until(device, lambda status: status.timeout_count >= timeout_count + 2)
        assert device.status.camera.source == "sensor"
        simulation.set_camera_faults()
        collect_results(device, 2)


def test_selftest_names_the_setting_that_corrects_a_bus_fault(patch_model):
    with boot_with_camera(patch_model, RT1060, StillScene(generate_patch_image(0))) as (simulation, device, _):
        simulation.set_camera_faults("late-data", "swapped-bytes")
        for setting in ("falling_edge", "swap_bytes"):
            outcome, detail = check_camera(device)
            assert outcome == "fail" and f"--camera-set {setting.replace('_', '-')}" in detail
            device.configure_camera(**{setting: True})
        assert check_camera(device)[0] == "pass"


def test_no_frame_is_skipped_at_60_fps(patch_model, clip_path):
    board = replace(RT1170, camera=CameraConfig(frame_rate=60))
    with boot_with_camera(patch_model, board, VideoScene(clip_path)) as (_, device, _):
        device.start_camera()
        results = collect_results(device, 12)
        assert set(np.diff([result.capture_sequence for result in results])) == {1}
        np.testing.assert_allclose(np.diff([result.capture_microseconds for result in results]), 1e6 / 60, atol=200)

        device.configure_camera(settle_count=3)
        poll_until(device, lambda status: status.source == "built-in")
        assert "receiver errors 0x100" in device.status.camera.failure


@pytest.mark.parametrize(("reserved_kib", "buffer_count", "period_count"), [(0, 2, 3), (300, 1, 4)])
def test_slow_detector_drops_frames_but_never_tears(
    patch_model, clip_path, monkeypatch, reserved_kib, buffer_count, period_count
):
    """Each frame is held for 80 ms and read again at the end, which the CSI model would report as a torn read."""
    hold_frame = "    timers_wait_milliseconds(80);\n    (void)*(const volatile uint32_t *)frame->pixels;\n"
    edit_source(monkeypatch, "camera/camera.c", "    (void)frame;\n", hold_frame)
    board = replace(RT1060, stage_bytes=MemoryBudget(0, 0, reserved_kib * KIB, 0, 0))
    buffers = build_firmware(patch_model, board).placement.frame_buffers
    assert buffers.estimate_fps(0.08, 0.081) == 30 / period_count
    with boot_with_camera(patch_model, board, VideoScene(clip_path)) as (_, device, _):
        device.start_camera()
        results = collect_results(device, 5)
        device.pause_camera()
    assert device.status.camera.buffer_count == buffer_count
    assert set(np.diff([result.capture_sequence for result in results])) == {period_count}
    periods = np.diff([result.capture_microseconds for result in results]) / (1e6 / 29.6)
    np.testing.assert_allclose(periods, period_count, atol=0.02)
    assert device.status.camera.dropped_count >= 4 * (period_count - 1)


def test_missing_cache_invalidation_is_reported(patch_model, clip_path, monkeypatch):
    edit_source(monkeypatch, "camera/csi.c", "flush_data_cache(); /* only now", "; /* only now")
    with (
        pytest.raises(LinkError, match="read without a cache invalidation"),
        boot_with_camera(patch_model, RT1060, VideoScene(clip_path)) as (_, device, _),
    ):
        device.start_camera()
        collect_results(device, 1)


@pytest.mark.parametrize("board", [RT1060, RT1170], ids=lambda board: board.name)
def test_vga_frames_are_captured_to_sdram(patch_model, board):
    board = replace(board, camera=CameraConfig(size=VGA, settings=SensorSettings(mirror=True)))
    frame = VideoFrame(0, 5000.5, generate_patch_image(1))
    with boot_with_camera(patch_model, board, LockstepScene()) as (_, device, camera):
        assert device.status.camera.format_source().endswith("640x480 at 30 fps, 2 frame buffers in SDRAM")
        assert_frame_matches_host(patch_model, device, camera, replace(frame, seconds=2.5))
        # Boxes are mapped back from the mirrored sensor image, and the timestamp wraps.
        result = CameraInput(device, camera).detect(frame)
    assert result.capture_microseconds == 5_000_500_000 - 2**32
    expected = sorted(detection.box for detection in Predictor(patch_model).predict(frame.pixels))
    np.testing.assert_allclose(sorted(detection.box for detection in result.detections), expected, atol=0.01)


def test_sim_finds_people_through_camera(shared_directory, tmp_path):
    arguments = ("slimssd-person", shared_directory / "data/clips/TUD-Campus.mp4", "--frames", "3", "--json")
    actual, expected = (
        [json.loads(line) for line in run_cli(*command).stdout.splitlines()]
        for command in (("sim", *arguments, "--camera", "-o", tmp_path), ("predict", *arguments))
    )
    assert [line["frame"] for line in actual] == [0, 1, 2]
    for actual_line, expected_line in zip(actual, expected, strict=True):
        boxes = np.array([detection["box"] for detection in actual_line["detections"]])
        assert np.abs(boxes - expected_line["detections"][0]["box"]).max(axis=1).min() < 10
    assert len(list(read_video(tmp_path / "TUD-Campus.mp4"))) == 3


def test_fps_reports_sensor_and_its_limit(patch_model_file, clip_path):
    output = run_cli("fps", "--sim", patch_model_file, "--video", clip_path, "--sensor", "OV7725").stdout
    assert output.startswith("30.0 fps, estimated")
    assert "The sensor limits this" in output
    assert "OV7725, 320x240 at 30 fps, 2 frame buffers in OCRAM" in output
    assert "0 overflows, 0 errors, 0 timeouts" in output
