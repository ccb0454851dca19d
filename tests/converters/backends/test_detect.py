import subprocess

import pytest

from mcu_det.converters.backends.compiled.target import CORTEX_M7
from mcu_det.converters.backends.detect.generator import compute_workspace_bytes, generate_detect_sources
from mcu_det.converters.detection.description import Description
from tests.support.detect_host import (
    STRICT_C_FLAGS,
    STUB_ENGINE_SOURCE,
    build_io_graph,
    write_detect_sources,
)
from tests.support.heads import HEAD_MODELS

MAIN_SOURCE = """
#include <stdio.h>
int main(void) {
    uint8_t pixels[4] = {1, 2, 3, 4};
    mcu_det_frame frame = {pixels, 2, 2, 0, MCU_DET_GRAY8};
    mcu_det_box boxes[3];
    int found = first_detect(&frame, FIRST_THRESHOLD, boxes, 3);
    printf("%d %d ", found, first_detect(&frame, FIRST_THRESHOLD, boxes, 3));
    printf("%d %d %d %s", second_detect(&frame, 0.5f, boxes, 3), first_detect(NULL, 0, boxes, 3), pixels[3],
           second_labels[0]);
    return 0;
}
"""


def test_two_models_link_together_and_do_not_modify_frame(tmp_path):
    label = '"*/ %s ??/ \\ <script>\né'
    graph, description = HEAD_MODELS["fomo"]
    sources = [
        write_detect_sources(tmp_path / "first", *HEAD_MODELS["yolo"], "first"),
        write_detect_sources(
            tmp_path / "second", graph, description.model_copy(update={"labels": [label, "b"]}), "second"
        ),
    ]
    main = tmp_path / "main.c"
    main.write_text(
        "".join(STUB_ENGINE_SOURCE.format(name=name, NAME=name.upper()) for name in ("first", "second")) + MAIN_SOURCE
    )
    includes = [f"-I{source.parent}" for source in sources]
    subprocess.run(["gcc", *STRICT_C_FLAGS, *includes, *sources, main, "-o", tmp_path / "both"], check=True)
    assert subprocess.check_output([tmp_path / "both"]).decode() == f"1 1 2 -1 4 {label}"


def test_emits_only_required_decoder_headers():
    files = generate_detect_sources(*HEAD_MODELS["ssd"], "model")
    assert [name for name in files if "search" in name or "stage" in name] == ["mcu_det_search_softmax.h"]
    assert [name for name in files if name.endswith(".c")] == ["model_detect.c"]


@pytest.mark.parametrize("name", ["centernet", "thundernet"])
def test_target_object_needs_no_libm_and_matches_workspace_size(name, tmp_path):
    graph, description = HEAD_MODELS[name]
    source, object_path = write_detect_sources(tmp_path, graph, description), tmp_path / "detect.o"
    subprocess.run(
        ["arm-none-eabi-gcc", *CORTEX_M7.compiler_flags, *STRICT_C_FLAGS, "-O0", "-c", source, "-o", object_path],
        check=True,
    )
    symbols = [
        line.split()
        for line in subprocess.check_output(["arm-none-eabi-nm", "-S", object_path], text=True).splitlines()
    ]
    undefined_symbols = {symbol[1] for symbol in symbols if symbol[0] == "U"}
    assert undefined_symbols <= {"memcpy", "memset", "model_input", "model_invoke", "model_output"}
    ram_bytes = sum(int(symbol[1], 16) for symbol in symbols if len(symbol) == 4 and symbol[2] in "bBdD")
    assert abs(ram_bytes - compute_workspace_bytes(description)) < 64


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "model",
    [
        (build_io_graph((1, 8, 8, 3)), Description()),
        (build_io_graph((1, 49, 10, 8)), Description()),
        *HEAD_MODELS.values(),
    ],
)
def test_sources_compile_without_warnings(compiler, model, tmp_path):
    subprocess.run(
        [compiler, *STRICT_C_FLAGS, "-Wshadow", "-fsyntax-only", write_detect_sources(tmp_path, *model)], check=True
    )
