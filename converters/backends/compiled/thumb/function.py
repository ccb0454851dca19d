"""Builder for one kernel, `void kernel(const uint32_t *arguments)`, from instructions on virtual registers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest

from mcu_det.converters.backends.compiled.target import Target
from mcu_det.converters.backends.compiled.thumb.instructions import ShiftedOperand, VirtualInstruction, VirtualRegister
from mcu_det.converters.backends.compiled.thumb.registers import assign_registers, rematerialize_values
from mcu_det.converters.backends.compiled.thumb.scheduler import schedule_block
from mcu_det.converters.backends.compiled.timing import (
    EARLY_OPERAND_CLASSES,
    InstructionClass,
    OperandRole,
    get_instruction_class,
)

type Operand = VirtualRegister | ShiftedOperand | int


_ALLOCATABLE_REGISTERS = (*(f"r{number}" for number in range(13)), "lr")
_SAVED_REGISTER_BYTES = 9 * 4
_STACK_POINTER = VirtualRegister("sp")
_MAX_IMMEDIATE_OFFSET = 4095
_LOW_REGISTER_ACCESS = re.compile(r"(?:ldr|str) r[0-7], \[(sp|r[0-7]), #(\d+)\]")


def asr(value: VirtualRegister, amount: int) -> ShiftedOperand:
    return ShiftedOperand(value, "asr", amount)


def lsl(value: VirtualRegister, amount: int) -> ShiftedOperand:
    return ShiftedOperand(value, "lsl", amount)


def lsr(value: VirtualRegister, amount: int) -> ShiftedOperand:
    return ShiftedOperand(value, "lsr", amount)


def ror(value: VirtualRegister, amount: int) -> ShiftedOperand:
    return ShiftedOperand(value, "ror", amount)


@dataclass(frozen=True)
class StackSlot:
    """One 32-bit word of the stack frame."""

    index: int


@dataclass(frozen=True)
class AssembledFunction:
    lines: tuple[str, ...]
    code_bytes: int
    """Upper bound that counts 4 bytes per instruction, except for the word accesses that have a 2-byte encoding."""
    stack_bytes: int


def _get_max_size(line: str) -> int:
    if access := _LOW_REGISTER_ACCESS.fullmatch(line):
        base, offset = access[1], int(access[2])
        return 2 if offset % 4 == 0 and offset < (1024 if base == "sp" else 128) else 4
    return 0 if line.endswith(":") else 4


def _build_data_instruction(
    mnemonic: str, result: VirtualRegister | None, operands: tuple[Operand, ...]
) -> VirtualInstruction:
    instruction_class = get_instruction_class(
        mnemonic, any(isinstance(operand, ShiftedOperand) for operand in operands)
    )
    operand_texts, sources, roles = ["{0}"] if result else [], list[VirtualRegister](), []
    last_register_operand = next((operand for operand in operands[::-1] if not isinstance(operand, int)), None)
    for operand in operands:
        if isinstance(operand, int):
            operand_texts.append(f"#{operand}")
            continue
        value, shift = (
            (operand, "") if isinstance(operand, VirtualRegister) else (operand.value, ", {} #{}".format(*operand[1:]))
        )
        if instruction_class is InstructionClass.MULTIPLY:
            roles.append(OperandRole.MULTIPLICAND if len(sources) < 2 else OperandRole.ACCUMULATOR)
        elif shift or (instruction_class in EARLY_OPERAND_CLASSES and operand is last_register_operand):
            roles.append(OperandRole.EARLY)
        else:
            roles.append(OperandRole.ALU_INPUT)
        sources.append(value)
        operand_texts.append(f"{{{len(sources)}}}{shift}")
    return VirtualInstruction(
        f"{mnemonic} {', '.join(operand_texts)}", instruction_class, result, tuple(sources), tuple(roles)
    )


def _build_memory_instruction(
    mnemonic: str, data: VirtualRegister, base: VirtualRegister, offset: int | VirtualRegister
) -> VirtualInstruction:
    instruction_class = get_instruction_class(mnemonic)
    sources, address_text = (
        ((base, offset), "[{1}, {2}]") if isinstance(offset, VirtualRegister) else ((base,), f"[{{1}}, #{offset}]")
    )
    roles = (OperandRole.EARLY,) * len(sources)
    word = (base, offset) if base.register and isinstance(offset, int) and mnemonic in ("ldr", "str") else None
    if instruction_class is InstructionClass.STORE:
        text = f"{mnemonic} {{{len(sources) + 1}}}, {address_text}"
        return VirtualInstruction(
            text, instruction_class, None, (*sources, data), (*roles, OperandRole.STORE_DATA), word
        )
    # For offsets that are multiples of 4, bit 2 tells whether two loads share a TCM bank, for any alignment of `base`.
    bank = (base, offset & 4) if isinstance(offset, int) and offset % 4 == 0 else None
    return VirtualInstruction(f"{mnemonic} {{0}}, {address_text}", instruction_class, data, sources, roles, word, bank)


class FunctionBuilder:
    """Collects instructions into basic blocks, and schedules and register-allocates each at the next label or branch.

    The `emit*` methods append an instruction. `get_constant`, `get_word`, `get_sum` and `get_sign_extended_pair` append
    nothing: they return a rematerializable value, which is computed before its uses. A variable is a `StackSlot` or a
    register from `reserve_registers`; all other computed values are local to their block.
    """

    def __init__(self, target: Target, is_unscheduled: bool = False) -> None:
        """Unscheduled code takes under half the time to build, and has nearly the same size."""
        self.timing, self._is_unscheduled = target.timing, is_unscheduled
        self._lines: list[str] = []
        self._block: list[VirtualInstruction] = []
        self._free_registers = list(_ALLOCATABLE_REGISTERS)
        self._live_in_registers: dict[VirtualRegister, str] = {}
        self._slot_count = 0
        self._label_count = 0
        self._argument_slots: dict[int, StackSlot] = {}
        self._constant_slots: dict[int, StackSlot] = {}
        self._rematerializable_values: defaultdict[VirtualRegister | None, dict[object, VirtualRegister]] = defaultdict(
            dict
        )
        """By the value that each is derived from, then by its operation."""

    def emit(self, mnemonic: str, *operands: Operand, into: VirtualRegister | None = None) -> VirtualRegister:
        """Append a data-processing instruction and return its result: the variable `into`, or a new temporary."""
        result = into or VirtualRegister()
        self._block.append(_build_data_instruction(mnemonic, result, operands))
        self._rematerializable_values.pop(result, None)  # they were derived from the variable's previous value
        return result

    def add_immediate(
        self, value: VirtualRegister, amount: int, into: VirtualRegister | None = None
    ) -> VirtualRegister:
        """Append `value + amount` for an `amount` of any sign and magnitude."""
        operand = abs(amount) if abs(amount) <= _MAX_IMMEDIATE_OFFSET else self.get_constant(abs(amount))
        return self.emit("add" if amount >= 0 else "sub", value, operand, into=into)

    def emit_load(
        self,
        mnemonic: str,
        base: VirtualRegister,
        offset: int | VirtualRegister = 0,
        into: VirtualRegister | None = None,
    ) -> VirtualRegister:
        result = into or VirtualRegister()
        self._block.append(_build_memory_instruction(mnemonic, result, *self._legalize_offset(base, offset)))
        return result

    def emit_long_accumulation(self, low: VirtualRegister, high: VirtualRegister, *factors: VirtualRegister) -> None:
        """Append an SMLAL into two variables. The scheduler does not track them, so this needs `keep_program_order`."""
        self._block.append(_build_data_instruction("smlal", None, (low, high, *factors)))

    def emit_store(
        self, mnemonic: str, value: VirtualRegister, base: VirtualRegister, offset: int | VirtualRegister = 0
    ) -> None:
        self._block.append(_build_memory_instruction(mnemonic, value, *self._legalize_offset(base, offset)))

    def get_constant(self, number: int) -> VirtualRegister:
        """Return `number`, truncated to 32 bits, as a rematerializable value."""
        low_half, high_half = number & 0xFFFF, (number >> 16) & 0xFFFF
        text = f"movw {{0}}, #{low_half}" + (f"; movt {{0}}, #{high_half}" if high_half else "")
        return self._get_rematerializable_value(
            ("constant", number),
            None,
            VirtualInstruction(
                text, InstructionClass.SINGLE_ISSUE if high_half else InstructionClass.ALU, VirtualRegister()
            ),
        )

    def get_stack_constant(self, number: int) -> VirtualRegister:
        """Return `number` as one load from a slot that the prologue initializes. `get_constant` may take two moves."""
        if number not in self._constant_slots:
            self._constant_slots[number] = self.allocate_slot()
        return self.read_variable(self._constant_slots[number])

    def get_word(self, base: VirtualRegister, offset: int) -> VirtualRegister:
        """Return the word at `base + offset` as a rematerializable value. The word must not change during the block."""
        base, legal_offset = self._legalize_offset(base, offset)
        return self._get_rematerializable_value(
            ("word", legal_offset), base, _build_memory_instruction("ldr", VirtualRegister(), base, legal_offset)
        )

    def get_sum(self, base: VirtualRegister, addend: VirtualRegister | int) -> VirtualRegister:
        """Return `base + addend` as a rematerializable value. `addend` is a variable or an encodable immediate."""
        return self._get_rematerializable_value(
            ("sum", addend), base, _build_data_instruction("add", VirtualRegister(), (base, addend))
        )

    def get_sign_extended_pair(self, packed_word: VirtualRegister, odd_bytes: bool) -> VirtualRegister:
        """Return bytes 0 and 2 (1 and 3 if `odd_bytes`) of `packed_word` as two int16, as a rematerializable value."""
        instruction = _build_data_instruction(
            "sxtb16", VirtualRegister(), (ror(packed_word, 8) if odd_bytes else packed_word,)
        )
        return self._get_rematerializable_value(("widened", odd_bytes), packed_word, instruction)

    def get_argument_slot(self, index: int) -> StackSlot:
        """Return the stack slot that the prologue initializes with `arguments[index]`. The kernel may modify it."""
        if index not in self._argument_slots:
            self._argument_slots[index] = self.allocate_slot()
        return self._argument_slots[index]

    def read_argument(self, index: int) -> VirtualRegister:
        return self.read_variable(self.get_argument_slot(index))

    def allocate_slot(self) -> StackSlot:
        self._slot_count += 1
        return StackSlot(self._slot_count - 1)

    def allocate_slots(self, count: int) -> list[StackSlot]:
        """Return `count` slots at consecutive addresses."""
        return [self.allocate_slot() for _ in range(count)]

    def get_slot_address(self, slot: StackSlot) -> tuple[VirtualRegister, int]:
        """Return the base register and the offset of `slot`."""
        return _STACK_POINTER, 4 * slot.index

    def read_variable(self, location: StackSlot | VirtualRegister) -> VirtualRegister:
        return self.get_word(*self.get_slot_address(location)) if isinstance(location, StackSlot) else location

    def write_variable(self, location: StackSlot | VirtualRegister, value: VirtualRegister) -> None:
        if isinstance(location, StackSlot):
            base, offset = self.get_slot_address(location)
            self.emit_store("str", value, base, offset)
            self._rematerializable_values[base].pop(("word", offset), None)  # later reads reload
        else:
            self.emit("mov", value, into=location)

    def increment_variable(self, location: StackSlot | VirtualRegister, amount: int) -> None:
        """Add `amount` to the variable at `location`. Call this after the block's last use of the variable."""
        if amount and isinstance(location, StackSlot):
            self.write_variable(location, self.add_immediate(self.read_variable(location), amount))
        elif amount and isinstance(location, VirtualRegister):
            self.add_immediate(location, amount, into=location)

    def interleave_instructions[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield each of `items`, then interleave the instructions emitted for them round-robin.

        This exposes parallelism between dependency chains that are longer than the scheduler's lookahead.
        """
        preceding_instructions, chains = self._block, []
        for item in items:
            self._block = []
            yield item
            chains.append(self._block)
        self._block = preceding_instructions + [
            instruction
            for round_instructions in zip_longest(*chains)
            for instruction in round_instructions
            if instruction
        ]

    @contextmanager
    def reserve_registers(self, count: int, prefers_high: bool = False) -> Iterator[list[VirtualRegister]]:
        """Reserve `count` physical registers as variables, which keep their values across blocks.

        `prefers_high` leaves r0 to r7, which have 16-bit loads, to the temporaries.
        """
        self._flush_block()
        free_registers = self._free_registers
        registers = free_registers[-count:] if prefers_high else free_registers[:count]
        self._free_registers = [register for register in free_registers if register not in registers]
        yield [VirtualRegister(register) for register in registers]
        self._flush_block()
        self._free_registers = free_registers

    def adopt_registers(self, variables: list[VirtualRegister]) -> list[VirtualRegister]:
        """Return the values of `variables`, whose reservation has just ended, as temporaries of the next block."""
        self._live_in_registers = {VirtualRegister(): str(variable.register) for variable in variables}
        return list(self._live_in_registers)

    @contextmanager
    def keep_program_order(self) -> Iterator[None]:
        """Emit one block that the caller has scheduled. It must not use rematerializable values."""
        self._flush_block()
        yield
        self._lines += assign_registers(self._block, self._free_registers, {})
        self._block = []

    @contextmanager
    def loop_count_down(self, counter: StackSlot | VirtualRegister, step: int = 1, *, last: int = 0) -> Iterator[None]:
        """Emit a do-while loop that decrements `counter` by `step`.

        `last`, the value of `counter` in the final iteration, must be 0 or `step`.
        """
        with self._emit_loop("bne" if last else "bpl"):
            yield
            if isinstance(counter, StackSlot):
                self.write_variable(counter, self.emit("subs", self.read_variable(counter), step))
            else:
                self.emit("subs", counter, step, into=counter)

    @contextmanager
    def loop_repeat(self, iteration_count: int) -> Iterator[None]:
        """Emit a loop that runs its body `iteration_count` times, which must be at least 1."""
        if iteration_count == 1:
            yield
            return
        self.write_variable(counter := self.allocate_slot(), self.get_constant(iteration_count - 1))
        with self.loop_count_down(counter):
            yield

    @contextmanager
    def loop_until_equal(self, pointer: VirtualRegister, end: StackSlot) -> Iterator[None]:
        """Emit a do-while loop that ends when `pointer`, which the body advances, equals `end`."""
        with self._emit_loop("bne"):
            yield
            self._block.append(_build_data_instruction("cmp", None, (pointer, self.read_variable(end))))

    def assemble(self) -> AssembledFunction:
        """Add the prologue and the epilogue and return the function. The builder cannot be used afterwards."""
        self._flush_block()
        frame_bytes = 4 * (self._slot_count | 1)  # an odd word count plus 9 saved registers keeps SP 8-byte aligned
        # The prologue is built last, when the used arguments are known. r0 holds the `arguments` pointer.
        body, self._lines, self._free_registers = self._lines, [], list(_ALLOCATABLE_REGISTERS[1:])
        for index, slot in self._argument_slots.items():
            self.write_variable(slot, self.emit_load("ldr", VirtualRegister("r0"), 4 * index))
        for number, slot in self._constant_slots.items():
            self.write_variable(slot, self.get_constant(number))
        self._flush_block()
        lines = [
            "push {r4-r11, lr}",
            f"sub sp, #{frame_bytes}",
            *self._lines,
            *body,
            f"add sp, #{frame_bytes}",
            "pop {r4-r11, pc}",
        ]
        return AssembledFunction(tuple(lines), sum(map(_get_max_size, lines)), frame_bytes + _SAVED_REGISTER_BYTES)

    @contextmanager
    def _emit_loop(self, branch: str) -> Iterator[None]:
        self._flush_block()
        self._label_count += 1
        label = self._label_count
        self._lines.append(f"{label}:")
        yield
        self._flush_block()
        self._lines.append(f"{branch} {label}b")

    def _get_rematerializable_value(
        self, key: tuple[object, ...], base: VirtualRegister | None, instruction: VirtualInstruction
    ) -> VirtualRegister:
        if key not in (values := self._rematerializable_values[base]):
            assert instruction.result
            instruction.result.rematerialization_sequence = (
                *(base.rematerialization_sequence if base else ()),
                instruction,
            )
            values[key] = instruction.result
        return values[key]

    def _legalize_offset(
        self, base: VirtualRegister, offset: int | VirtualRegister
    ) -> tuple[VirtualRegister, int | VirtualRegister]:
        """Return an equivalent (base, offset) whose immediate offset fits the 12 bits of a load or store."""
        if isinstance(offset, int):
            for mask in (0xFF000, 0xFF00000):  # Thumb-2 encodes any 8 adjacent bits as an immediate
                if offset & mask:
                    base = self.get_sum(base, offset & mask)
            offset &= _MAX_IMMEDIATE_OFFSET
        return base, offset

    def _flush_block(self) -> None:
        if self._block:
            if self._is_unscheduled:
                block = rematerialize_values(self._block, len(self._free_registers))
            else:
                block = schedule_block(self._block, len(self._free_registers), self.timing)
            self._lines += assign_registers(block, self._free_registers, self._live_in_registers)
        self._block, self._live_in_registers = [], {}
