"""Applications on a device: the C, under sanitizers on the fake board and in Renode, against the host."""

import contextlib

import numpy as np
import pytest

from mcu_det.applications.c_sources import compute_state_bytes
from mcu_det.applications.config import LineConfig
from mcu_det.boards import DEFAULT_BOARD
from mcu_det.capture import capture
from mcu_det.link.device import connect
from mcu_det.link.errors import LinkError
from mcu_det.link.protocol import LinkRequest, get_enum_members
from mcu_det.link.reports import FrameResult
from mcu_det.profiling.elf_image import ElfImage
from mcu_det.profiling.estimate import profile
from mcu_det.simulator.renode import simulate_model
from mcu_det.verification.application_comparison import ApplicationComparator
from mcu_det.video import VideoFrame
from tests.support.fake_board import FAST_RETRY_TIMEOUTS, FakeBoard, build_fake_board_program, generate_patch_image
from tests.support.scenes import build_patch_application, draw_patches

STAGES = {
    "frame": {"size": [100, 74]},
    "motion_gate": {},
    "tiles": {"columns": 3, "rows": 2},
    "line": [{"points": [0.5, 0, 0.5, 1]}],
    "region": [{"points": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}],
    "settle": {},
}
APPLICATION = build_patch_application(**STAGES)


def generate_crossing_frames():
    """Yield a video in which a patch moves from the left to the right half, and rests there."""
    for index in range(26):
        yield VideoFrame(index, index / 10, draw_patches([min(20 + 5 * index, 100), 44]))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_fake_board_program(APPLICATION, tmp_path_factory.mktemp("application"))


@pytest.fixture
def board(program, tmp_path):
    with contextlib.ExitStack() as stack:
        board = FakeBoard(program, tmp_path)
        stack.callback(board.stop_device)
        yield board


@pytest.fixture
def device(board):
    with connect(board.start_device(), FAST_RETRY_TIMEOUTS) as device:
        yield device


def test_every_stage_equals_the_host(device):
    comparator = ApplicationComparator(APPLICATION)
    random_frames = [VideoFrame(index, index / 7, generate_patch_image(index // 3)[:, 9:]) for index in range(20)]
    tiny_frames = [VideoFrame(0, 0, np.full((height, width, 3), 200, np.uint8)) for height, width in ((1, 1), (3, 7))]
    for frames in (generate_crossing_frames(), random_frames, tiny_frames[:1], tiny_frames[1:]):
        assert comparator.compare_frames(device, "", frames).difference == ""


def test_report_of_a_crossing(device):
    reports = [device.detect(frame.pixels, seconds=frame.seconds).report for frame in generate_crossing_frames()]
    assert (reports[0].occupancy, reports[-1].occupancy, reports[-1].counts) == ((0,), (1,), ((1, 0),))
    assert [report.is_skipped for report in reports] == [False] * 17 + [True] * 9
    assert sum(report.has_settled for report in reports) == 1


def test_lines_can_be_replaced_on_a_running_device(device):
    device.restart_application([LineConfig(points=(0.4, 1, 0.4, 0)), LineConfig(points=(0, 0.9, 1, 0.9))])
    results = [device.detect(frame.pixels, seconds=frame.seconds) for frame in generate_crossing_frames()]
    assert results[-1].report.counts == ((0, 1), (0, 0))


@pytest.mark.parametrize("lines", [[(5, 5, 5, 5, 0)], [(-1, 0, 9, 9, 0)], [(0, 0, 9, 9, 0)] * 9, [(0, 0, 9)]])
def test_invalid_lines_are_rejected_by_the_device(device, lines):
    request = LinkRequest.from_fields("restart", np.array(lines, "<i2").tobytes(), replaces_lines=True)
    assert device.connection.send_request(request).message.outcome == get_enum_members("outcome")["MALFORMED"]


def test_camera_frames_do_not_continue_an_uploaded_video(device):
    for frame in generate_crossing_frames():
        device.detect(frame.pixels, seconds=frame.seconds)
    device.start_camera()
    while not (results := [report for report in device.poll_reports() if isinstance(report, FrameResult)]):
        pass
    assert results[0].report.counts == ((0, 0),)


def test_capture_saves_one_frame_for_each_rest(device, tmp_path):
    assert next(capture(device, tmp_path / "frames", "settled")).is_file()
    device.start_camera(hold="settled")  # the fake board's scene does not move again
    results = []
    while not results or (results[-1].capture_microseconds - results[0].capture_microseconds) % 2**32 < 500_000:
        results += device.poll_reports()
        assert not (device.status.held_frame or any(result.report.has_settled for result in results))


def test_a_missed_detection_after_a_pause_does_not_repeat_a_rest(device):
    frames = [
        VideoFrame(index, index / 25 + 3 * (index >= 12), draw_patches([] if index == 12 else [64, 44]))
        for index in range(28)
    ]
    assert sum(device.detect(frame.pixels, seconds=frame.seconds).report.has_settled for frame in frames) == 1
    assert ApplicationComparator(APPLICATION).compare_frames(device, "", frames).difference == ""


def test_a_reset_during_a_video_is_an_error(board, device):
    device.detect(draw_patches([20, 40]))
    board.reset_device()
    with pytest.raises(LinkError, match="reset during the video"):
        for index in range(1, 100):
            device.detect(draw_patches([20, 40]), seconds=index)


def test_two_models_share_one_arena_in_renode():
    detector = {"model": "patches", "labels": ["green"]}
    application = build_patch_application(**STAGES, detector=detector, crop={"model": "patches", "count": 2})
    frames = [VideoFrame(index, index / 10, generate_patch_image(index // 2)) for index in range(6)]
    with simulate_model(application, DEFAULT_BOARD) as (firmware, device):
        comparison = ApplicationComparator(application).compare_frames(device, "", frames)
    assert comparison.difference == "" and comparison.box_count > len(frames)
    image = ElfImage.from_elf(firmware.elf.read_bytes())
    assert len(image.sections[".fast_arena"].data) - image.symbols["model_shared_arena_fast"].size < 32
    assert image.symbols["state"].size < len(image.sections[".workspace"].data) <= compute_state_bytes(application)


def test_profile_counts_every_run_of_each_model():
    crop = {"model": "patches", "count": 2, "passes": 2}
    application = build_patch_application(**STAGES, crop=crop)
    result, single = profile(application, photo=draw_patches([64, 44])), profile(application.detector)
    assert result.inference_cycles == pytest.approx((6 + 4) * single.inference_cycles, rel=0.01)
    assert result.frame_cycles == pytest.approx(sum(result.causes.values()), rel=0.001)
    assert result.preprocess_cycles > 0 < result.decode_cycles
