"""Application files: loading, errors, and saving lines."""

import pytest

from mcu_det.applications.application import add_tracking
from mcu_det.applications.config import LineConfig
from mcu_det.applications.saving import save_lines
from mcu_det.boards import DEFAULT_BOARD
from mcu_det.building.applications import generate_application_engine
from mcu_det.converters.errors import InputError
from mcu_det.link.manifest import compute_model_id
from mcu_det.models import list_zoo_applications, load_model
from mcu_det.viewer.line_store import LineStore
from tests.support.fake_board import build_patch_detector, save_model

DETECTOR_TABLE = '[detector]\nmodel = "model.tflite"\n'
NEW_LINES = [LineConfig(points=(0.1, 0.2, 0.9, 0.8))]


@pytest.fixture
def write_application(tmp_path):
    save_model(build_patch_detector(), tmp_path)

    def write_file(text):
        (tmp_path / "door.toml").write_text(text, "utf-8", newline="")
        return tmp_path / "door.toml"

    return write_file


@pytest.mark.parametrize("name", list_zoo_applications())
def test_zoo_applications_load(name):
    assert load_model(name).config.frame


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[detector]\nmodel = "absent.tflite"', r"detector.model = 'absent.tflite': .*does not exist"),
        ('[detector]\nmodel = "door.toml"', r"detector.model = 'door.toml'"),
        ('[detector]\nmodle = "model.tflite"', r"detector.modle = 'model.tflite': unknown key"),
        ("[tracker]", "detector is missing"),
        ("version = 2\n" + DETECTOR_TABLE, "version = 2: .*upgrade"),
        (DETECTOR_TABLE + 'labels = ["red"]', r"detector.labels = \['red'\]: .*no label 'red'"),
        (DETECTOR_TABLE + '[crop]\nmodel = "absent"', "crop.model = 'absent'"),
        (DETECTOR_TABLE + '[crop]\nmodel = "model.tflite"\n[reading]', "crop.model = 'model.tflite': .*digits"),
        (DETECTOR_TABLE + "[reading]", "crop is missing"),
        (DETECTOR_TABLE + "[[line]]\npoints = [240, 0, 240, 360]", r"line\[0\].points = \[240, 0, 240, 360\]: .*outs"),
        (DETECTOR_TABLE + "[[line]]\npoints = [0.5, 0.5, 0.5, 0.5]", r"line\[0\].points = \[0.5, .*no length"),
        (DETECTOR_TABLE + "[[line]]\npoints = [0.5, 0, 0.5]", r"line\[0\].points = \[0.5, 0, 0.5\]: .*too short"),
        (DETECTOR_TABLE + "[[line]]\npoints = [0.5, 0, nan, 1]", r"line\[0\].points = \[0.5, 0, nan, 1\]"),
        (DETECTOR_TABLE + "[line]\npoints = [0.5, 0, 0.5, 1]", r"expected \[\[line\]\] tables"),
        (DETECTOR_TABLE + "[[region]]\npoints = [[0, 0], [0.5, 0.5], [1, 1]]", r"region\[0\].points = .*no area"),
        (DETECTOR_TABLE + "[tracker]\nmax_tracks = 0", "tracker.max_tracks = 0"),
        (DETECTOR_TABLE + "[frame]\nsize = [320]", r"frame.size = \[320\]"),
        ('labels = ["a"]\n[head]\ntype = "fomo"', "--describe"),
        ("[detector", "not valid UTF-8 TOML"),
    ],
)
def test_invalid_file_names_the_key_and_the_value(write_application, text, message):
    with pytest.raises(InputError, match=f"door.toml.*{message}"):
        load_model(write_application(text))


def test_frame_that_exceeds_the_memory_is_named(write_application):
    application = load_model(write_application(DETECTOR_TABLE + "[frame]\nsize = [4096, 4096]\nformat = 'rgb888'"))
    with pytest.raises(InputError, match=r"frame.size = \[4096, 4096\].*does not fit the rt1060"):
        generate_application_engine(application, DEFAULT_BOARD)


def test_saving_lines_keeps_the_rest_of_the_file(write_application):
    text = (
        f"\ufeff# the front door\n{DETECTOR_TABLE}[[line]]\npoints = [0.5, 0, 0.5, 1]\n[settle]\nseconds = 1 # slow\n"
    )
    path = write_application(text.replace("\n", "\r\n"))
    save_lines(load_model(path), NEW_LINES, path)
    config = load_model(path).config
    assert (config.line, config.settle.seconds) == (NEW_LINES, 1)
    assert "# the front door" in path.read_text() and "# slow" in path.read_text()


def test_saved_zoo_application_names_zoo_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_model(LineStore(load_model("people-counter")).save_lines(NEW_LINES)).config
    assert (config.line, config.detector.model) == (NEW_LINES, load_model("people-counter").config.detector.model)


def test_saving_to_a_new_file_keeps_the_model_and_overwrites_nothing(write_application, tmp_path):
    model_path, other_path = tmp_path / "model.tflite", write_application(DETECTOR_TABLE)
    application = add_tracking(load_model(model_path), str(model_path))
    (tmp_path / "site").mkdir()
    save_lines(application, NEW_LINES, tmp_path / "site/new.toml")
    expected = add_tracking(application, "", [NEW_LINES[0].points])
    assert compute_model_id(load_model(tmp_path / "site/new.toml")) == compute_model_id(expected)
    assert compute_model_id(expected) != compute_model_id(application)
    with pytest.raises(InputError, match="exists"):
        save_lines(application, NEW_LINES, other_path)
    assert other_path.read_text() == DETECTOR_TABLE
