import dataclasses

import numpy as np
import pytest

from mcu_det.boards import BOARDS
from mcu_det.building import planning
from mcu_det.converters.model import prepare_model
from mcu_det.models import ZOO_DIRECTORY, load_model
from mcu_det.verification.bisection import find_first_mismatching_operators
from mcu_det.verification.verify import verify
from tests.support.command_line import run_cli
from tests.support.fake_board import build_patch_detector, save_model
from tests.support.graph_builder import GraphBuilder


@pytest.mark.parametrize("board", ["rt1060", "rt1170"])
@pytest.mark.parametrize("name", sorted(model.parent.name for model in ZOO_DIRECTORY.glob("*/model.tflite")))
def test_every_zoo_model_passes_on_both_boards(name, board):
    result = verify(load_model(name), board=BOARDS[board])
    assert result.passed, result.format_lines()


def test_model_with_1300_kb_tflm_arena_passes_on_rt1060(shared_directory):
    process = run_cli(
        "verify",
        shared_directory / "models/nxp_nanodet_m05_320_int8.tflite",
        shared_directory / "data/voc2007/images/000677.jpg",
    )
    assert "PASSED: the compiled engine on the rt1060 in Renode" in process.stdout


def test_reports_first_mismatching_layer(monkeypatch):
    builder = GraphBuilder((1, 40))  # not an image shape, so the input tensor is sent without pre-processing
    layer = builder.input
    for _ in range(3):
        layer = builder.add_operator(
            "FULLY_CONNECTED",
            layer,
            *builder.create_weights(layer, (40, 40), 0, False),
            quantization=builder.create_quantization(),
        )
    model = prepare_model(builder.build_graph())
    faulty, compile_graph = model.graph.operators[1], planning.compile_graph

    def compile_with_wrong_bias(graph, *arguments, **options):
        bias = dataclasses.replace(faulty.inputs[2], data=faulty.inputs[2].values + np.int32(2000))
        corrupted = dataclasses.replace(faulty, inputs=[*faulty.inputs[:2], bias])
        operators = [corrupted if operator is faulty else operator for operator in graph.operators]
        return compile_graph(dataclasses.replace(graph, operators=operators), *arguments, **options)

    monkeypatch.setattr(planning, "compile_graph", compile_with_wrong_bias)
    monkeypatch.setattr(planning, "load_or_compute", lambda _key, compute: compute())  # bypasses the result cache
    result = verify(model)
    assert not result.passed
    assert f"first layer that differs is operator 1 of 3, FULLY_CONNECTED {faulty.output.name!r}" in result.cause


@pytest.mark.parametrize("faulty_index", range(9))
def test_bisection_finds_faulty_operator_and_skips_unrunnable_prefixes(faulty_index):
    builder = GraphBuilder((1, 4, 4, 4))
    layer = builder.input
    for _ in range(3):
        layer = builder.add_operator("ADD", layer, builder.add_conv(builder.add_conv(layer, 4), 4))

    def matches_reference(subgraph):
        return None if len(subgraph.operators) == 4 else len(subgraph.operators) <= faulty_index

    assert list(find_first_mismatching_operators(builder.build_graph(), matches_reference)) == (
        [3, 4] if faulty_index in (3, 4) else [faulty_index]
    )


def test_verifies_board_over_serial_port(fake_board, patch_model_file, tmp_path):
    port = fake_board.start_device(inference_microseconds=2000)
    assert "PASSED" in run_cli("verify", patch_model_file, "--port", port).stdout
    other_model = save_model(build_patch_detector(["cat", "dog"]), tmp_path)
    assert "runs another model" in run_cli("verify", other_model, "--port", port, expected_exit_code=2).stderr
    fake_board.stop_device()
    failure_output = run_cli(
        "verify", patch_model_file, "--port", fake_board.start_device(wrong_bits=1), expected_exit_code=1
    ).stdout
    assert "output 0: 1 of 576 values differ, by up to 1, first at [0, 0, 0, 0]" in failure_output
    assert "In Renode this model's firmware matches" in failure_output
