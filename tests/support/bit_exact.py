"""Runs compiled code on an emulated core, and checks its outputs against TFLite Micro and its memory accesses."""

import numpy as np
import unicorn

from mcu_det.converters.backends.compiled.engine import compile_graph
from mcu_det.converters.runtime.reference import ReferenceInterpreter
from mcu_det.profiling.elf_image import link_image
from mcu_det.profiling.emulator import STACK_BYTES, STACK_TOP, Emulator
from tests.support.graph_builder import generate_random_input

STRICT_COMPILER_FLAGS = ("-O2", "-std=c99", "-Wall", "-Wextra", "-Werror")
_GUARD_BYTES = 256


def assert_graph_bit_exact(graph, watch=True, inputs=None, **options):
    compiled = compile_graph(graph, **options)
    assert_compiled_bit_exact(graph, compiled, watch, inputs)
    return compiled


def assert_compiled_bit_exact(graph, compiled, watch=True, inputs=None):
    image = link_image(compiled.files, STRICT_COMPILER_FLAGS)
    assert image.flash_bytes <= compiled.flash_bytes
    assert_image_bit_exact(graph, compiled, image, watch, inputs)


def assert_image_bit_exact(graph, compiled, image, watch=True, inputs=None):
    emulator, reference = Emulator(image), ReferenceInterpreter(graph)
    arenas = [image.symbols[name] for name in ("fast", "bulk") if name in image.symbols]
    rng = np.random.default_rng(0)
    for arena in arenas:  # random contents expose reads of uninitialized memory
        emulator.write_memory(arena.address, rng.bytes(arena.size))
    end = max(arena.address + arena.size for arena in arenas)
    emulator.write_memory(end, guard := rng.bytes(_GUARD_BYTES))
    emulator.write_memory(STACK_TOP - STACK_BYTES, unused_stack := rng.bytes(STACK_BYTES - compiled.stack_bytes))
    faults = _watch_accesses(emulator, arenas, compiled.stack_bytes) if watch else []

    assert emulator.call_function("model_init") == 0
    for values in inputs or [generate_random_input(graph, seed) for seed in range(2)]:
        emulator.write_memory(emulator.call_function("model_input"), values.tobytes())
        assert emulator.call_function("model_invoke") == 0
        assert not faults, faults[:3]
        for index, expected in enumerate(reference.run(values)):
            actual = np.frombuffer(
                emulator.read_memory(emulator.call_function("model_output", index), expected.size), np.int8
            )
            np.testing.assert_array_equal(actual.reshape(expected.shape), expected)
        if watch:  # once is enough, as addresses do not depend on the input
            emulator.core.hook_del(emulator.watch)
            watch = False
    assert emulator.read_memory(end, _GUARD_BYTES) == guard
    assert emulator.read_memory(STACK_TOP - STACK_BYTES, len(unused_stack)) == unused_stack, (
        f"stack use exceeds stack_bytes={compiled.stack_bytes}"
    )


def _watch_accesses(emulator, arenas, stack_bytes):
    """Return a list that collects unaligned and out-of-bounds accesses, which the emulator itself does not reject."""
    writable = [range(arena.address, arena.address + arena.size) for arena in arenas]
    writable.append(range(STACK_TOP - stack_bytes, STACK_TOP))
    constants = [section.addresses for section in emulator.image.sections.values() if not section.is_writable]
    readable = writable + constants
    faults = []

    def check_access(_core, access, address, size, _value, _data):
        allowed = writable if access == unicorn.UC_MEM_WRITE else readable
        if address % min(size, 4) or not any(address in addresses for addresses in allowed):
            faults.append(f"access of {size} bytes at {address:#x}")

    emulator.watch = emulator.core.hook_add(unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE, check_access)
    return faults
