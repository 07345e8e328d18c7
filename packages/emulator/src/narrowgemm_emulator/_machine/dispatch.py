"""One launch: choose its workgroups, run them a batch at a time, and total what they did."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .._assembly import Kernel
from .._errors import Fault, Unsupported, Violation
from .._isa.decode import CATEGORIES, decode
from .._records import Counts, Launch, Limits, Triple, Workgroups
from .._targets import Target
from .abi import Entry, check_modes
from .address_space import AddressSpace
from .arrays import Array
from .global_memory import GlobalMemory
from .scheduler import Scheduler
from .state import Batch

_BATCH_BYTES = 256 << 20
_BATCH_LANES = 1 << 16  # past this an instruction's operands leave the CPU's cache


@dataclass(frozen=True)
class Request:
    target: Target
    kernel: Kernel
    arguments: list[bytes]
    grid: Triple
    block: Triple
    dynamic_lds_bytes: int
    workgroups: Workgroups
    limits: Limits

    @property
    def waves_per_group(self) -> int:
        return -(-math.prod(self.block) // self.target.lanes)

    @property
    def lds_bytes(self) -> int:
        return self.kernel.descriptor.get("group_segment_fixed_size", 0) + self.dynamic_lds_bytes


def dispatch(request: Request, space: AddressSpace) -> Launch:
    kernel, target, per_group = request.kernel, request.target, request.waves_per_group
    _check_sizes(request)
    check_modes(kernel, target)
    workgroups = _chosen_workgroups(request)
    program = decode(kernel, target)
    entry = Entry(kernel, request.arguments, space, request.grid, request.block, request.dynamic_lds_bytes)
    memory = GlobalMemory(space, workgroups)
    scheduler = Scheduler(program, kernel.statements, request.limits.instructions)

    scratch_bytes = kernel.descriptor.get("private_segment_fixed_size", 0)
    lanes = per_group * target.lanes
    footprint = lanes * (4 * program.vector_registers + scratch_bytes) + request.lds_bytes * (5 + 4 * per_group)
    at_once = max(1, min(_BATCH_BYTES // footprint, _BATCH_LANES // lanes))
    lds_read = lds_written = 0
    conflicts: Counter[int] = Counter()
    for begin in range(0, len(workgroups), at_once):
        groups = workgroups[begin : begin + at_once]
        memory.group_of_wave = np.arange(begin, begin + len(groups)).repeat(per_group)
        batch = Batch(
            target,
            memory,
            len(groups),
            per_group,
            vector_registers=program.vector_registers,
            lds_bytes=request.lds_bytes,
            scratch_bytes=scratch_bytes,
        )
        entry.start(batch, groups)
        try:
            with np.errstate(all="ignore"):
                scheduler.run(batch)
        except Violation as violation:
            raise _fault(violation, request, groups, scheduler.position) from None
        except Unsupported as refusal:
            text, line, _ = kernel.statements[scheduler.position]
            raise Unsupported(f"{kernel.name} cannot be emulated: {refusal}: {text}  (assembly line {line})") from None
        lds_read, lds_written = lds_read + batch.lds.bytes_read, lds_written + batch.lds.bytes_written
        conflicts.update(batch.bank_conflicts)
        del batch

    by_category, by_opcode = dict.fromkeys(CATEGORIES, 0), Counter[str]()
    for instruction, count in zip(program.instructions, scheduler.executed, strict=True):
        by_category[instruction.category] += count
        by_opcode[instruction.opcode] += count
    counts = Counts(
        workgroups=len(workgroups),
        waves=len(workgroups) * per_group,
        instructions=by_category,
        opcodes=dict(+by_opcode),
        bytes_read=memory.bytes_read,
        bytes_written=memory.bytes_written,
        lds_bytes=request.lds_bytes,
        lds_bytes_read=lds_read,
        lds_bytes_written=lds_written,
        bank_conflicts=dict(conflicts) if target.gfx950 else None,
    )
    return Launch(name=kernel.name, assembly=kernel.assembly, grid=request.grid, block=request.block, counts=counts)


def _check_sizes(request: Request) -> None:
    name, target = request.kernel.name, request.target
    if min(request.grid) < 0 or (not target.gfx950 and max(request.grid[1:]) > 0xFFFF):
        raise ValueError(f"the grid of {name} is {request.grid}; sizes start at 0, and y and z end at 65535 on gfx1250")
    if min(request.block) < 1 or math.prod(request.block) > request.kernel.max_threads:
        raise ValueError(f"the block of {name} is {request.block}; it takes 1 to {request.kernel.max_threads} threads")
    if request.dynamic_lds_bytes < 0 or request.lds_bytes > target.lds_bytes:
        raise ValueError(f"{name} asks for {request.lds_bytes} bytes of LDS; {target.name} has {target.lds_bytes}")


def _chosen_workgroups(request: Request) -> Array:
    """[workgroup, axis], in the order of dispatch."""
    name, grid, total = request.kernel.name, request.grid, math.prod(request.grid)
    chosen = request.workgroups(name, grid) if callable(request.workgroups) else request.workgroups
    flat = range(total) if chosen is None or not total else sorted({_flat_index(one, name, grid) for one in chosen})
    waves = len(flat) * request.waves_per_group
    if waves > request.limits.waves:
        raise ValueError(
            f"{name} would run {waves} waves, past the limit of {request.limits.waves}; "
            "choose some of its workgroups with workgroups=, or raise Limits.waves"
        )
    index = np.array(flat, np.int64)
    width, height = max(grid[0], 1), max(grid[1], 1)
    return np.stack([index % width, index // width % height, index // (width * height)], axis=1)


def _flat_index(workgroup: int | tuple[int, ...], name: str, grid: Triple) -> int:
    indices, sizes = (workgroup, grid) if isinstance(workgroup, tuple) else ((workgroup,), (math.prod(grid),))
    pairs = list(zip(indices, sizes, strict=False))
    if not 1 <= len(indices) <= 3 or not all(-size <= index < size for index, size in pairs):
        raise ValueError(f"workgroups names {workgroup}, but the grid of {name} is {grid}")
    return sum(index % size * math.prod(sizes[:axis]) for axis, (index, size) in enumerate(pairs))


def _fault(violation: Violation, request: Request, groups: Array, position: int) -> Fault:
    group, wave = divmod(violation.wave, request.waves_per_group)
    statement = request.kernel.statements[position]
    return Fault(
        violation.kind,
        violation.detail,
        request.kernel.name,
        tuple(groups[group].tolist()),
        wave,
        statement.text,
        statement.line,
        statement.source,
        violation.argument,
        violation.byte_range,
    )
