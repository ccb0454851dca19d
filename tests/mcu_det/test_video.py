import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from mcu_det.cli.annotation_writer import assign_file_names
from mcu_det.converters.errors import InputError
from mcu_det.images import load_image
from mcu_det.media import MediaFile
from mcu_det.sample_image import get_sample_image_path
from mcu_det.video import VideoEncoder, VideoInfo, inspect_video, read_video
from tests.support.command_line import run_cli
from tests.support.videos import write_video


def generate_noise_frames(count, width=64, height=48):
    return list(np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8))


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_applies_display_matrix_to_odd_sized_frames(tmp_path, rotation, is_mirrored):
    upright = np.zeros((33, 51, 3), np.uint8)
    upright[:16, :20] = (255, 0, 0)
    stored = np.rot90(np.fliplr(upright) if is_mirrored else upright, -rotation // 90)
    path = write_video(tmp_path / "téléphone %d.MOV", [stored] * 3, rotation=rotation, is_mirrored=is_mirrored)

    assert (inspect_video(path).size, inspect_video(path).frame_count) == ((51, 33), 3)
    assert all(np.abs(frame.pixels.astype(int) - upright).mean() < 3 for frame in read_video(path))


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_timestamps_follow_a_variable_frame_rate(tmp_path, name):
    path = write_video(tmp_path / name, generate_noise_frames(5), milliseconds=[200, 240, 500, 517, 1200])

    assert inspect_video(path).frame_count == 5
    assert [frame.seconds for frame in read_video(path)] == pytest.approx([0, 0.04, 0.3, 0.317, 1.0])


@pytest.mark.parametrize("name", ["raw.h264", "clip.ts", "clip.avi"])
def test_reads_other_containers(tmp_path, name):
    path = write_video(tmp_path / name, generate_noise_frames(6))

    assert inspect_video(path).frame_count == 6
    assert np.diff([frame.seconds for frame in read_video(path)]) == pytest.approx([0.04] * 5)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_rejects_truncated_file(tmp_path, name, options):
    path = write_video(tmp_path / name, generate_noise_frames(50), options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    with pytest.raises(InputError, match="is truncated"):
        inspect_video(path)


def test_rejects_unknown_codec(tmp_path):
    path = write_video(tmp_path / "a.mkv", generate_noise_frames(2))
    path.write_bytes(path.read_bytes().replace(b"V_MPEG4/ISO/AVC", b"V_UNKNOWN/CODEC"))

    with pytest.raises(InputError, match="no decoder"):
        inspect_video(path)


def test_rejects_playlist_that_names_another_file(tmp_path):
    write_video(tmp_path / "other.mp4", generate_noise_frames(2))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")

    with pytest.raises(InputError, match="not a video"):
        inspect_video(tmp_path / "a.mp4")


def test_predict_prints_a_line_per_frame_and_writes_an_annotated_video(tmp_path):
    portrait = load_image(get_sample_image_path())[::4, ::4][:149, :127]
    frames = [portrait, np.zeros_like(portrait), portrait, portrait]
    path = write_video(tmp_path / "clip.mkv", frames, milliseconds=[0, 100, 150, 400])

    process = run_cli("predict", "slimssd-person", path, "--frames", 3, "--json", "-o", tmp_path / "out")

    lines = [json.loads(line) for line in process.stdout.splitlines()]
    assert [(line["frame"], bool(line["detections"])) for line in lines] == [(0, True), (1, False), (2, True)]
    assert sorted(entry.name for entry in (tmp_path / "out").iterdir()) == [".mcu-det-files.json", "clip.mp4"]
    annotated = list(read_video(tmp_path / "out/clip.mp4"))
    assert [frame.seconds for frame in annotated] == pytest.approx([0, 0.1, 0.15])
    assert np.abs(annotated[0].pixels[:149, :127].astype(int) - portrait).max() > 100


def test_output_names_are_unique_ignoring_case():
    paths = ["a/x.jpg", "b/X.JPEG", "x-3.jpg", "c/x.jpg", "a/x.jpg", "x.bmp"]

    names = assign_file_names([MediaFile(Path(path)) for path in paths])

    assert list(names.values()) == ["x.jpg", "X-2.jpg", "x-3.jpg", "x-4.jpg", "x.png"]


def test_encoded_video_keeps_the_pixel_aspect_ratio(tmp_path):
    info = VideoInfo((64, 48), Fraction(25), 1, pixel_aspect_ratio=Fraction(4, 3))
    encoder = VideoEncoder(tmp_path / "anamorphic.mp4", info)
    encoder.add_frame(np.zeros((48, 64, 3), np.uint8), 0)
    encoder.close()

    assert inspect_video(tmp_path / "anamorphic.mp4").pixel_aspect_ratio == Fraction(4, 3)
