import dataclasses

from mcu_det.converters.backends.compiled.kernels.matmul import MatmulKernel
from mcu_det.converters.backends.compiled.kernels.requantize import RequantizeMethod, Requantizer
from mcu_det.converters.backends.compiled.linking import assemble_kernel
from mcu_det.converters.backends.compiled.target import CORTEX_M7
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder
from mcu_det.profiling.cycle_counter import count_cycles
from mcu_det.profiling.elf_image import link_image
from tests.support.bit_exact import assert_graph_bit_exact
from tests.support.graph_builder import GraphBuilder


def test_matmul_pairs_each_smlad_with_one_instruction():
    lines = assemble_kernel(
        MatmulKernel(
            24,
            3,
            Requantizer(RequantizeMethod.TWO_MULTIPLIES, adds_zero_point=False, uses_lookup_table=False),
            unrolled_pair_count=32,
        ),
        CORTEX_M7,
    ).lines
    smlads = [index for index, line in enumerate(lines) if line.startswith("smlad")]
    assert len(smlads) == 6 * 24
    assert smlads[-12] - smlads[12] <= 2 * (len(smlads) - 24) + 2


def test_rematerializes_values_without_spilling():
    code = FunctionBuilder(CORTEX_M7)
    with code.reserve_registers(1) as (pointer,):
        code.write_variable(pointer, code.read_variable(code.get_argument_slot(0)))
        total = code.get_constant(0)
        for offset in [*range(0, 80, 4)] * 2:
            total = code.emit("add", total, code.get_word(pointer, offset))
        code.emit_store("str", total, pointer)
    lines = code.assemble().lines
    assert 20 < sum(line.startswith("ldr") and "sp" not in line for line in lines) < 40
    assert sum(line.startswith("str") for line in lines) == 2  # the argument's copy, and the result


def test_scheduler_and_cycle_counter_use_target_timing():
    timing = dataclasses.replace(CORTEX_M7.timing, dual_issue_pairs=frozenset(), shared_slot_classes=frozenset())
    single_issue_target = dataclasses.replace(CORTEX_M7, timing=timing)
    builder = GraphBuilder((1, 6, 7, 8))
    graph = builder.build_graph(builder.add_depthwise(builder.add_conv(builder.input, 8, 3)))
    dual_issue, single_issue = (
        assert_graph_bit_exact(graph, target=target) for target in (CORTEX_M7, single_issue_target)
    )
    assert single_issue.files != dual_issue.files
    image = link_image(dual_issue.files)
    assert count_cycles(image, "model_invoke", target=single_issue_target) > 1.4 * count_cycles(image, "model_invoke")


def test_long_block_stays_dual_issued_to_its_end():
    code = FunctionBuilder(CORTEX_M7)
    with code.reserve_registers(2) as (source, destination):
        for offset in range(0, 2000, 4):
            code.emit_store("str", code.emit_load("ldr", source, offset), destination, offset)
    mnemonics = "".join(line[0] for line in code.assemble().lines[2:-2])
    assert "ssss" not in mnemonics
    assert "llll" not in mnemonics


def test_store_follows_earlier_load_of_same_word():
    code = FunctionBuilder(CORTEX_M7)
    with code.reserve_registers(3) as (pointer, old_value, new_value):
        code.emit("mul", old_value, old_value, into=old_value)
        code.emit_load("ldr", pointer, 8, into=old_value)  # waits for the multiplication
        code.emit_store("str", new_value, pointer, 8)
    assert [line[:3] for line in code.assemble().lines[2:-2]] == ["mul", "ldr", "str"]
