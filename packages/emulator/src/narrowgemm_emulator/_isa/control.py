"""Branches, waits, barriers and the mode register."""

import re

import numpy as np

from .._errors import Unsupported, Violation
from .._machine.arrays import Array
from .._machine.ordering import Queue
from .._machine.program import Jump, Pause, Step
from .._machine.state import EXEC, M0, SATURATE, SCC, VCC, Waves
from .operands import Decoding, family, raw, words_writer

_COUNTERS = {
    "vmcnt": (Queue.LOAD,),  # gfx950 queues its stores with its loads
    "lgkmcnt": (Queue.LDS, Queue.SCALAR),
    "expcnt": (),
    "loadcnt": (Queue.LOAD,),
    "storecnt": (Queue.STORE,),
    "dscnt": (Queue.LDS,),
    "kmcnt": (Queue.SCALAR,),
    "asynccnt": (Queue.ASYNC_LOAD, Queue.ASYNC_STORE),
    "tensorcnt": (Queue.TENSOR,),
}
_WORKGROUP_BARRIER = -1
_ROUNDING_BITS = 4
_FP16_OVFL = 23
_REPLAY_MODE = 25


@family(
    r"[sv]_nop|s_(?:delay_alu|wait_alu|wait_xcnt|waitcnt_depctr|clause|setprio|setprio_inc_wg|set_vgpr_msb|wakeup)"
    r"|s_(?:icache_inv|dcache_inv|dcache_wb|prefetch_\w+|code_end|incperflevel|decperflevel|ttracedata\w*)"
    r"|(?:global|flat)_prefetch_b8"
)
def _hint(d: Decoding) -> Step:
    """Spacing, priority and caches change no value, and a prefetch cannot fault."""
    d.modifiers.clear()
    d.operands.clear()
    return lambda waves: None


@family(r"buffer_(?:inv|wbl2)|global_(?:inv|wb|wbinv)")
def _cache_control(d: Decoding) -> Step:
    d.ignore("sc0", "sc1", "scope")
    if not d.target.gfx950:
        d.queue = Queue.LOAD if d.name == "global_inv" else Queue.STORE
    return lambda waves: None


@family(r"s_sendmsg")
def _message(d: Decoding) -> Step:
    if d.expect(1)[0].text != "sendmsg(MSG_DEALLOC_VGPRS)":
        raise Unsupported(f"the message {d.operands[0].text} is not modelled")
    return lambda waves: None


@family(r"s_(endpgm|sleep)")
def _pause(d: Decoding, name: str) -> Step:
    return lambda waves: Pause.END if name == "endpgm" else Pause.SLEEP


@family(r"s_trap")
def _trap(d: Decoding) -> Step:
    def step(waves: Waves) -> None:
        raise Violation("trap", "traps, as a failed device assertion does", int(waves.ids[0]))

    return step


@family(r"s_branch|s_cbranch_(scc|vcc|exec)([01]|n?z)")
def _branch(d: Decoding, register: str | None, test: str | None) -> Step:
    (label,) = d.expect(1)
    if label.text not in d.labels:
        raise Unsupported(f"the branch target {label.text} is not a label of the kernel")
    to = d.labels[label.text]
    if register is None:
        return lambda waves: Jump(to)
    begin = {"scc": SCC, "vcc": VCC, "exec": EXEC}[register]
    span, if_set = slice(begin, begin + (1 if register == "scc" else d.target.lanes // 32)), test in ("1", "nz")
    return lambda waves: Jump(to, waves.scalars[span, waves.rows, 0].any(axis=0) == if_set)


@family(r"s_get_?pc_[bi]64")
def _get_position(d: Decoding) -> Step:
    """Begins a long branch. The next instruction adds a label's distance, which `Decoding` counts from 0."""
    write = words_writer(d.expect(1)[0], 2)
    return lambda waves: write(waves, np.zeros((2, 1, 1), np.uint32), None)


@family(r"s_(?:set|add)_?pc_[bi]64")
def _long_branch(d: Decoding) -> Step:
    read, labelled = raw(d.expect(1)[0], "b64"), set(d.labels.values())

    def step(waves: Waves) -> Jump:
        to, *others = set(read(waves)[:, 0].tolist())
        if others or to not in labelled:
            raise Unsupported("a computed branch is not modelled")
        return Jump(to)

    return step


def _wait(limits: dict[str, int]) -> Step:
    queues = [(queue, outstanding) for counter, outstanding in limits.items() for queue in _COUNTERS[counter]]

    def step(waves: Waves) -> None:
        for queue, outstanding in queues:
            waves.batch.clocks.wait(waves.ids, queue, outstanding)

    return step


def _immediate(d: Decoding) -> int:
    (operand,) = d.expect(1)
    if operand.file != "constant":
        raise Unsupported(f"the operand {operand.text} of {d.name} is not modelled")
    return int(operand.value)


@family(r"s_waitcnt")
def _wait_gfx950(d: Decoding) -> Step:
    if d.operands:
        packed = _immediate(d)
        limits = {"vmcnt": packed & 15 | packed >> 14 << 4, "lgkmcnt": packed >> 8 & 15}
        return _wait({name: limit for name, limit in limits.items() if limit != (63 if name == "vmcnt" else 15)})
    d.ignore("&")
    return _wait({name: int(d.modifiers.pop(name).rstrip(")")) for name in _COUNTERS if name in d.modifiers})


@family(rf"s_wait_({'|'.join(_COUNTERS)})(_dscnt)?")
def _wait_gfx1250(d: Decoding, counter: str, with_lds: str | None) -> Step:
    packed = _immediate(d)
    return _wait({counter: packed >> 8 & 63, "dscnt": packed & 63} if with_lds else {counter: packed})


@family(r"s_wait_idle")
def _wait_idle(d: Decoding) -> Step:
    return _wait(dict.fromkeys(("loadcnt", "storecnt", "dscnt", "kmcnt"), 0))


@family(r"s_barrier")
def _barrier(d: Decoding) -> Step:
    def step(waves: Waves) -> Pause:
        waves.batch.barrier.signal(waves.ids)
        return Pause.BARRIER

    return step


@family(r"s_barrier_wait")
def _barrier_wait(d: Decoding) -> Step:
    """Any number that is not negative means the named barrier that the wave has joined."""
    number = (_immediate(d) + 0x8000) % 0x10000 - 0x8000
    if number < _WORKGROUP_BARRIER:
        raise Unsupported(f"barrier {number}, of a cluster or the trap handler, is not modelled")
    return lambda waves: Pause.BARRIER if number == _WORKGROUP_BARRIER else Pause.NAMED_BARRIER


@family(r"s_barrier_(signal|init|join)")
def _barrier_operation(d: Decoding, action: str) -> Step:
    """M0 holds a named barrier's number in bits 4:0, and its member count in 22:16."""
    (operand,) = d.expect(1)
    if operand.value == _WORKGROUP_BARRIER and action == "signal":
        return lambda waves: waves.batch.barrier.signal(waves.ids)
    if operand.value < 0:
        raise Unsupported(f"barrier {operand.text}, of a cluster or the trap handler, is not modelled")
    read = raw(operand)

    def step(waves: Waves) -> None:
        barriers = waves.batch.named_barriers
        word: Array = np.broadcast_to(read(waves)[:, 0], len(waves.ids))
        if action == "join":
            barriers.joined[waves.ids] = word & 31
        elif action == "init":
            barriers.initialise(waves.ids, word & 31, waves.scalars[M0, waves.rows, 0] >> 16 & 0x7F)
        else:
            barriers.signal(waves.ids, word & 31, word >> 16 & 0x7F)

    return step


def _hardware_field(text: str) -> tuple[str, int, int]:
    found = re.fullmatch(r"hwreg\(HW_REG_(?:WAVE_)?(\w+), (\d+), (\d+)\)", text)
    return (found[1], int(found[2]), int(found[3])) if found else (text, 0, 32)


@family(r"s_setreg(?:_imm32)?_b32")
def _set_register(d: Decoding) -> Step:
    register, source = d.expect(2)
    name, offset, width = _hardware_field(register.text)
    if name == "SCHED_MODE" or (name, offset, width) == ("MODE", _REPLAY_MODE, 1):
        return lambda waves: None
    if name == "MODE" and offset + width <= _ROUNDING_BITS and source.file == "constant":
        if int(source.value) % (1 << width) == 0:  # to nearest even, as it already is
            return lambda waves: None
    if (name, offset, width) != ("MODE", _FP16_OVFL, 1):
        raise Unsupported(f"writing {register.text} is not modelled")
    read = raw(source)
    return lambda waves: waves.set_scalars(SATURATE, read(waves)[None] & 1)


@family(r"s_getreg_b32")
def _get_register(d: Decoding) -> Step:
    destination, register = d.expect(2)
    if _hardware_field(register.text) != ("IB_STS2", 6, 4):  # the cluster's number, which is 0 outside one
        raise Unsupported(f"reading {register.text} is not modelled")
    write = words_writer(destination, 1)
    return lambda waves: write(waves, np.zeros((1, 1, 1), np.uint32), None)
