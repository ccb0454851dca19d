import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mcu_det.boards import BOARDS
from mcu_det.building import planning, toolchain
from mcu_det.building.engines import compile_for_board
from mcu_det.converters.backends.compiled.target import CORTEX_M4, CORTEX_M7
from mcu_det.converters.model import prepare_model
from mcu_det.profiling import estimate
from mcu_det.support import result_cache
from mcu_det.support.result_cache import load_or_compute
from tests.support.fake_board import build_patch_detector
from tests.support.random_layers import build_random_graph


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(result_cache, "RESULT_CACHE_DIRECTORY", tmp_path / "cache")
    return tmp_path / "cache"


def list_entries(cache_directory):
    return list(cache_directory.glob("*/*"))


def test_result_is_reused_until_the_key_or_the_sources_change(monkeypatch):
    assert load_or_compute(["a", b"bc"], lambda: 1) == 1
    assert load_or_compute(["a", b"bc"], lambda: 2) == 1
    assert load_or_compute(["a", b"b", b"c"], lambda: 3) == 3
    monkeypatch.setattr(result_cache, "_compute_source_digest", lambda: "edited")
    assert load_or_compute(["a", b"bc"], lambda: 4) == 4


@pytest.mark.parametrize(
    "corrupt", [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"old", b"odd")]
)
def test_corrupt_entry_is_computed_again(cache_directory, corrupt):
    load_or_compute(["key"], lambda: "old")
    [path] = list_entries(cache_directory)
    path.write_bytes(corrupt(path.read_bytes()))
    assert load_or_compute(["key"], lambda: "new") == "new"
    assert load_or_compute(["key"], lambda: "newer") == "new"


def test_nothing_is_stored_after_the_sources_change_under_the_process(cache_directory, monkeypatch):
    monkeypatch.setitem(result_cache._SOURCE_FILES_AT_IMPORT, Path(__file__), 0)
    assert load_or_compute(["key"], lambda: 1) == 1
    assert not list_entries(cache_directory)


def test_unwritable_cache_is_not_an_error(cache_directory):
    cache_directory.write_text("a file in place of the directory")
    assert [load_or_compute(["key"], lambda value=value: value) for value in (1, 2)] == [1, 2]


@pytest.mark.parametrize(("limit", "value"), [("MAX_SHARD_ENTRIES", 2), ("MAX_SHARD_BYTES", 2500)])
def test_size_is_bounded_and_recently_used_entries_stay(cache_directory, monkeypatch, limit, value):
    monkeypatch.setattr(result_cache, limit, value)
    load_or_compute(["in use"], lambda: bytes(1000))
    for index in range(100):
        for path in list_entries(cache_directory):
            os.utime(path, (0, path.stat().st_mtime - 1))  # the file system's clock is too coarse for this loop
        assert load_or_compute(["in use"], lambda: None)
        load_or_compute([index], lambda: bytes(1000))
    assert len(list_entries(cache_directory)) <= 2 * 16


def test_concurrent_writers_and_pruning_give_whole_results(cache_directory, monkeypatch):
    monkeypatch.setattr(result_cache, "MAX_SHARD_ENTRIES", 1)
    keys = [index // 4 % 40 for index in range(400)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda key: load_or_compute([key], lambda: bytes([key]) * 50_000), keys))
    assert results == [bytes([key]) * 50_000 for key in keys]
    assert not list(cache_directory.glob("*/unfinished-*"))


def test_object_file_depends_on_headers_flags_and_target(tmp_path, cache_directory):
    def compile_in(name, header, flags=("-O2", "-g"), target=CORTEX_M7):
        (tmp_path / name).mkdir()
        (tmp_path / name / "value.h").write_text(header)
        (tmp_path / name / "main.c").write_text('#include "value.h"\nint get_value(void) { return VALUE; }\n')
        [object_name] = toolchain.compile_sources({"main.c": flags}, tmp_path / name, target)
        return (tmp_path / name / object_name).read_bytes()

    assert compile_in("a", "#define VALUE 1") == compile_in("b", "#define VALUE 1")
    assert len(list_entries(cache_directory)) == 1
    compile_in("c", "#define VALUE 2")
    compile_in("d", "#define VALUE 1", flags=("-O0",))
    compile_in("e", "#define VALUE 1", target=CORTEX_M4)
    assert len(list_entries(cache_directory)) == 4


def test_compiled_model_depends_on_weights_name_and_core(monkeypatch):
    graph, board = prepare_model(build_random_graph(0, ["CONV_2D", "DEPTHWISE_CONV_2D"])).graph, BOARDS["rt1060"]
    files = compile_for_board(graph, board)[0].files
    with monkeypatch.context() as patch:
        patch.setattr(planning, "compile_graph", None)
        assert compile_for_board(graph, board)[0].files == files
    assert compile_for_board(graph, board, "other")[0].files != files
    assert compile_for_board(graph, replace(board, target=CORTEX_M4))[0].files != files
    graph.operators[0].inputs[1].data = graph.operators[0].inputs[1].values // 2
    assert compile_for_board(graph, board)[0].files != files


def test_profile_depends_on_image_and_description(monkeypatch):
    model = build_patch_detector()
    expected = estimate.profile(model)
    monkeypatch.setattr(estimate, "_trace_frame", lambda *_: 1 / 0)
    assert estimate.profile(model) == expected
    with pytest.raises(ZeroDivisionError):
        estimate.profile(model, photo=np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(ZeroDivisionError):
        estimate.profile(replace(model, description=model.description.with_head(threshold=0.9)))
