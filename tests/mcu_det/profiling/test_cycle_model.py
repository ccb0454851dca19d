"""Loops whose cycle counts follow from the Cortex-M7's issue rules."""

import pytest

from mcu_det.converters.backends.compiled.target import CORTEX_M7
from mcu_det.profiling.cycle_model import CycleCause, estimate_core_cycles
from mcu_det.profiling.elf_image import link_image
from mcu_det.profiling.emulator import Emulator
from mcu_det.profiling.tracing import trace_call

ITERATION_COUNT, UNROLL_COUNT = 200, 10

# Loop body and its expected cycles by cause. r0 points to zeroed, 8-byte aligned memory.
CASES = {
    "two_alu": ("add r1, r2, r3; add r4, r5, r6", {"issue": 1}),
    "chained_alu": ("add r1, r1, r2; add r1, r1, r3", {"issue": 2}),
    "two_operand_form": ("adds r1, #1; adds r1, #1", {"issue": 2}),
    "two_shifts": ("add r1, r2, r3, lsl #1; lsls r4, r5, #2", {"issue": 2}),
    "two_widenings": ("sxtb16 r1, r2; sxtb16 r3, r2, ror #8", {"issue": 2}),
    "load_beside_multiply": ("ldr r1, [r0]; smlad r2, r3, r4, r2", {"issue": 1}),
    "store_beside_multiply": ("str r1, [r0]; smlad r2, r3, r4, r2", {"issue": 2}),
    "load_to_multiplicand": ("ldr r1, [r0]; smlad r2, r1, r4, r2", {"issue": 2}),
    "multiply_to_saturate": ("mul r1, r2, r3; ssat r4, #8, r1; mov r5, r6", {"issue": 4}),
    "plain_operand": ("sxtb16 r1, r1", {"issue": 1}),
    "early_operand_of_extension": ("sxtab16 r1, r2, r1", {"issue": 2}),
    "early_operand_of_packing": ("pkhbt r1, r2, r1", {"issue": 2}),
    "early_operand_of_extraction": ("ubfx r1, r1, #0, #8", {"issue": 2}),
    "early_operand_of_insertion": ("bfi r1, r1, #8, #8", {"issue": 2}),
    "register_list": ("ldm r0, {r1-r6}", {"issue": 3}),
    "divide": ("udiv r1, r2, r7", {"issue": 7}),
    "skipped_multiplies": (
        "cmp r7, #0; itt eq; muleq r1, r2, r3; muleq r4, r2, r3; mov r5, r6; mov r8, r6",
        {"issue": 3},
    ),
    "two_banks": ("ldr r1, [r0]; ldr r2, [r0, #4]", {"issue": 1}),
    "one_bank": ("ldr r1, [r0]; ldr r2, [r0, #8]", {"issue": 1, "bank_conflicts": 1}),
    "unaligned": ("ldr r1, [r0, #1]; smlad r2, r3, r4, r2", {"issue": 1, "unaligned": 3}),
    "spill": ("str r1, [r0]; ldr r2, [r0]", {"issue": 1, "reloads": 3}),
    "byte_stores": ("strb r1, [r0]", {"issue": 1, "narrow_stores": 1.2}),
    "spaced_byte_stores": ("strb r1, [r0]; mul r2, r3, r4; mul r5, r3, r4", {"issue": 3}),
}
SINGLE_COPY_LOOPS = {
    "counter": "ldr r1, [r0]; adds r1, #1; str r1, [r0]",
    "conditional_counter": "cmp r7, #0; itt ne; ldrne r1, [r0]; addne r1, #1; cmp r7, r7; b 2f; 2: str r1, [r0]",
    "two_in_three": "adds r1, #1; cmp r1, #3; bne 2f; movs r1, #0; 2:",
    "alternating_calls": "tst r7, #1; ite eq; adreq r1, first; adrne r1, second; adds r1, #1; blx r1",
}


def format_loop(name, body, unroll_count):
    return f"""
        .global {name}
        .type {name}, %function
        {name}: push {{r4-r8, lr}}; movw r0, :lower16:data; movt r0, :upper16:data
        movs r1, #0; movs r7, #{ITERATION_COUNT}
        1: {"; ".join([body] * unroll_count)}
        subs r7, #1; bne.w 1b
        ldr r0, [r0]; pop {{r4-r8, pc}}"""


@pytest.fixture(scope="module")
def image():
    loops = [format_loop(name, body, UNROLL_COUNT) for name, (body, _) in CASES.items()]
    loops += [format_loop(name, body, 1) for name, body in SINGLE_COPY_LOOPS.items()]
    call_targets = ".balign 4; first: bx lr; .balign 4; second: bx lr"
    data = ".bss; .balign 8; .type data, %object; data: .space 64; .size data, 64"
    return link_image({"loops.S": "\n".join([".syntax unified; .thumb; .text", *loops, call_targets, data, ""])})


def estimate_cycles_by_cause(image, name):
    return {
        cause: cycles.sum()
        for cause, cycles in estimate_core_cycles(trace_call(Emulator(image), name), CORTEX_M7.timing)
    }


@pytest.mark.parametrize("name", CASES)
def test_issue_rules(image, name):
    cycles = estimate_cycles_by_cause(image, name)
    assert 7 <= cycles.pop(CycleCause.MISPREDICTS) <= 14  # the loop's exit
    for cause, total in cycles.items():
        assert total / ITERATION_COUNT / UNROLL_COUNT == pytest.approx(CASES[name][1].get(cause, 0), abs=0.25), cause


def test_less_frequent_branch_direction_is_mispredicted(image):
    assert estimate_cycles_by_cause(image, "two_in_three")[CycleCause.MISPREDICTS] == pytest.approx(
        7 * ITERATION_COUNT / 3, rel=0.05
    )


def test_changed_indirect_target_is_mispredicted(image):
    assert estimate_cycles_by_cause(image, "alternating_calls")[CycleCause.MISPREDICTS] == pytest.approx(
        7 * ITERATION_COUNT, rel=0.05
    )


def test_sampling_preserves_memory_and_instruction_count(image):
    emulator = Emulator(image)
    trace = trace_call(emulator, "counter")
    assert any(block.samples for block in trace.blocks)
    assert emulator.read_memory(image.symbols["data"].address, 4) == ITERATION_COUNT.to_bytes(4, "little")
    assert trace.instruction_count == 5 + 5 * ITERATION_COUNT + 2


def test_access_hook_in_it_block_has_no_side_effect(image):
    emulator, accesses = Emulator(image), []
    with emulator.watch_accesses(image.symbols["data"].addresses, lambda address, is_write: accesses.append(is_write)):
        trace_call(emulator, "conditional_counter")
    assert accesses == [False, True] * ITERATION_COUNT + [False]
    assert emulator.read_memory(image.symbols["data"].address, 4) == ITERATION_COUNT.to_bytes(4, "little")
