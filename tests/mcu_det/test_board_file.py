"""Tests of board files, of the named boards, and of planning for their memory."""

import json
import random
import re

import pytest

from mcu_det.board_file import build_board, load_board
from mcu_det.boards import BOARDS, KIB, MEMORIES, NAMED_BOARDS
from mcu_det.building.placement import ModelSections, place_models
from mcu_det.conversion.stored_models import find_stored_model
from mcu_det.convert import write_converted_model
from mcu_det.converters.errors import CheckFailedError, InputError
from mcu_det.converters.model import prepare_model
from mcu_det.profiling.cycle_model import CycleCause
from mcu_det.profiling.estimate import profile
from tests.support.graph_builder import GraphBuilder

BOARD_TEXT = 'base = "rt1060"\nclock_mhz = 528\nlpuart = 3\n[memory]\nitcm_kib = 64\ndtcm_kib = 100\nocram_kib = 768\n'


def build_model(seed=0):
    builder = GraphBuilder((1, 32, 32, 3), seed)
    wide = builder.add_conv(builder.add_conv(builder.input, 16, 3), 32, 3)
    return prepare_model(builder.build_graph(wide))


def build_budget_board(base="rt1060", **memory):
    return build_board("board.toml", {"base": base, "memory": memory})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_board_file(tmp_path, encoding):
    path = tmp_path / "my */ board.TOML".replace("/", "")
    path.write_text(BOARD_TEXT, encoding, newline="\r\n")
    board = load_board(path)
    assert [board.get_capacity(memory) // KIB for memory in MEMORIES] == [64, 100, 768, 0, 7936]
    assert (board.name, board.core_hz, board.uart_index, board.kit) == ("my _ board.TOML", 528e6, 3, BOARDS["rt1060"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", 'base is missing; expected one of "rt1060"'),
        ('base = "rt1050"', 'base = "rt1050" is invalid; expected one of "rt1060"'),
        ("{base}version = 2", "version = 2 is invalid; expected one of 1"),
        ("{base}clock_mhz = 600000000", "clock_mhz = 600000000 is invalid; expected a number from 1 to 600"),
        ("{base}clock_mhz = nan", "clock_mhz = NaN is invalid"),
        ("{base}lpuart = 9", "lpuart = 9 is invalid; expected one of 1, 2, 3, 4, 5, 6, 7, 8"),
        ("{base}memory = 5", "memory = 5 is invalid; expected a table"),
        ("{base}[memory]\ndtcm_kib = -1", "memory.dtcm_kib = -1 is invalid; expected a number from 0 to 512"),
        ("{base}[memory]\ndtcm_kib = true", "memory.dtcm_kib = true is invalid"),
        ('{base}[memory]\ndtcm_kib = "128K"', 'memory.dtcm_kib = "128K" is invalid'),
        ("{base}[memory]\nitcm_kib = 9000", "memory.itcm_kib = 9000 is invalid; expected a number from 0 to 512"),
        (
            "{base}[memory]\nitcm_kib = 200\ndtcm_kib = 300",
            "dtcm_kib = 300 is invalid; expected a number from 0 to 288",
        ),
        ("{base}[memory]\nocram_kib = 1024", "memory.ocram_kib = 1024 is invalid; expected a number from 0 to 544"),
        ("{base}[memory]\ndtcm_kb = 64", "memory.dtcm_kb = 64 is an unknown key; for this base, expected memory."),
        ("{base}[flexram]\nitcm_kib = 100", "flexram.itcm_kib = 100 is invalid; expected one of 0, 32, 64"),
        (
            "{base}[flexram]\nitcm_kib = 128\ndtcm_kib = 128\n[memory]\ndtcm_kib = 129",
            "memory.dtcm_kib = 129 is invalid; expected a number from 0 to 128, the value of flexram.dtcm_kib",
        ),
        ('base = "cortex-m4"\nfloat = "double"', 'float = "double" is invalid; expected one of "soft", "single"'),
        ("{base}[frame]\nwidth = 640", "frame.height is missing; expected an integer from 1 to 1024"),
        ("{base}[frame]\nwidth = 64.5", "frame.width = 64.5 is invalid; expected an integer from 1 to 1280"),
        ("base = rt1060", "is not valid UTF-8 TOML"),
    ],
)
def test_error_names_key_value_and_range(tmp_path, text, message):
    (tmp_path / "board.toml").write_text(text.format(base='base = "rt1060"\n'))
    with pytest.raises(InputError, match=re.escape(message)):
        load_board(tmp_path / "board.toml")


def test_omitted_keys_keep_the_base():
    for name, base in NAMED_BOARDS.items():
        board = build_board("board.toml", {"base": name})
        assert list(map(board.get_capacity, MEMORIES)) == list(map(base.get_capacity, MEMORIES))
        assert (board.target, board.core_hz, board.speeds) == (base.target, base.core_hz, base.speeds)


def test_placements_that_fit_stay_within_the_budget():
    rng = random.Random(0)
    fit_count = 0
    for _ in range(300):
        board = build_budget_board(**{f"{key}_kib": rng.randrange(256) for key in ("itcm", "dtcm", "ocram", "sdram")})
        models = [
            ModelSections(
                *(rng.randrange(100_000) for _ in range(3)), rng.choices(range(40_000), k=rng.randint(1, 9)), 1
            )
            for _ in range(rng.randint(1, 3))
        ]
        placements, totals = place_models(board, models), dict.fromkeys(MEMORIES, 0)
        for model, placement in zip(models, placements, strict=True):
            memories = [placement.code_memory, placement.activation_memory, placement.bulk_memory]
            for memory, size in zip(
                memories + placement.weight_section_memories, [*model[:3], *model.weights], strict=True
            ):
                totals[memory] += size
        if placements[0].fits:
            fit_count += 1
            assert all(total <= board.get_capacity(memory) for memory, total in totals.items())
    assert 100 < fit_count < 300


def test_slower_memory_lowers_the_estimate():
    model = build_model()
    tcm, ocram, sdram = (
        profile(model, board)
        for board in (
            build_budget_board(),
            build_budget_board(dtcm_kib=0),
            build_budget_board(itcm_kib=0, dtcm_kib=0, ocram_kib=0, sdram_kib=1024),
        )
    )
    assert tcm.estimated_fps > ocram.estimated_fps > sdram.estimated_fps
    assert (sdram.code_in, sdram.weights_in, sdram.shortfall) == ("flash", ["SDRAM"], "")
    assert sdram.causes[CycleCause.SDRAM] > 0 == ocram.causes[CycleCause.SDRAM]
    assert 100 < tcm.stack_bytes < 1024


def test_estimate_uses_the_frame_of_the_board_file(tmp_path):
    board = build_board("board.toml", {"base": "cortex-m4", "frame": {"width": 51, "height": 40}})
    report = write_converted_model(build_model(), tmp_path, board=board, estimate_speed=True)
    assert "estimated for 51x40 frames" in report.format_summary()[0]
    result = profile(build_model(), find_stored_model(tmp_path).board)
    assert (result.frame_size, result.estimated_fps) == ((51, 40), report.engines["compiled"].estimated_fps)


def test_directory_keeps_its_board_and_plans_models_together(tmp_path):
    board = build_budget_board(itcm_kib=96, dtcm_kib=48, ocram_kib=0)
    first = write_converted_model(build_model(1), tmp_path, name="first", board=board, require_fit="compiled")
    assert 24 * KIB < first.engines["compiled"].ram_bytes < 48 * KIB
    with pytest.raises(CheckFailedError, match=r"does not fit the board\.toml"):
        write_converted_model(build_model(2), tmp_path, name="second", require_fit="compiled")
    second = write_converted_model(build_model(2), tmp_path, name="second", require_fit="compiled", shared_arena=True)
    assert second.planned_with == ["first"]
    assert second.engines["compiled"].memories["DTCM"].used <= 48 * KIB
    assert json.loads((tmp_path / "report.json").read_text())["shared_arena"]
    assert find_stored_model(tmp_path / "models" / "second").board == board
