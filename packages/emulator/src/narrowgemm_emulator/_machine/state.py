"""A batch of workgroups, and the sets of its waves that execute an instruction together."""

from collections import Counter
from functools import cached_property

import numpy as np

from .._errors import Kind, Violation
from .._targets import Target
from .arrays import Array, first
from .barriers import LdsBarriers, NamedBarriers, WorkgroupBarrier
from .global_memory import GlobalMemory
from .lds import Lds
from .ordering import GFX950_CAPACITIES, Clocks, Scoreboard

# Special registers sit in the scalar file, after s0 to s105.
VCC, TTMP, M0, EXEC, SCC, SATURATE, SCALARS = 106, 108, 124, 126, 128, 129, 130
POISON = 0x7FFF7FFF  # NaN as float32, and in every 16-bit and 8-bit part


def unpack_lanes(words: Array) -> Array:
    """[dword, wave, 1] of lane masks to [wave, lane] of bools."""
    by_wave = np.ascontiguousarray(words[:, :, 0].T)
    return np.unpackbits(by_wave.view(np.uint8), axis=1, bitorder="little").view(bool)


def pack_lanes(lanes: Array) -> Array:
    return np.packbits(np.ascontiguousarray(lanes), axis=1, bitorder="little").view(np.uint32).T[:, :, None]


class Batch:
    """Registers are [register, wave, lane], so that an instruction is one numpy step for all waves."""

    def __init__(
        self,
        target: Target,
        memory: GlobalMemory,
        groups: int,
        waves_per_group: int,
        *,
        vector_registers: int,
        lds_bytes: int,
        scratch_bytes: int,
    ) -> None:
        waves = groups * waves_per_group
        self.target, self.memory, self.waves_per_group = target, memory, waves_per_group
        self.vectors = np.full((vector_registers, waves, target.lanes), POISON, np.uint32)
        self.scalars = np.full((SCALARS, waves, 1), POISON, np.uint32)
        self.scratch = np.full((waves, target.lanes, scratch_bytes), 0xFF, np.uint8)
        self.clocks = Clocks(groups, waves_per_group, GFX950_CAPACITIES if target.gfx950 else {})
        self.scoreboard = Scoreboard(self.clocks)
        self.lds = Lds(groups, lds_bytes, self.clocks)
        self.barrier = WorkgroupBarrier(self.clocks)
        self.named_barriers = NamedBarriers(self.clocks)
        self.lds_barriers = LdsBarriers(self.clocks, self.lds)
        self.bank_conflicts: Counter[int] = Counter()
        self.line = 0  # of the instruction being executed


class Waves:
    """Waves at the same instruction. `steps` is the most instructions that any of them has executed."""

    def __init__(self, batch: Batch, ids: Array, steps: int = 0) -> None:
        self.batch, self.ids, self.steps = batch, ids, steps
        self.vectors, self.scalars = batch.vectors, batch.scalars
        self.shape = len(ids), batch.target.lanes
        stride = int(ids[1] - ids[0]) if len(ids) > 1 else 1
        regular = bool((np.diff(ids) == stride).all())
        self.rows: slice | Array = slice(int(ids[0]), int(ids[-1]) + 1, stride) if regular else ids

    @cached_property
    def active(self) -> Array | None:
        """EXEC as [wave, lane], or None when every lane is on."""
        words = self.scalars[EXEC : EXEC + self.shape[1] // 32, self.rows]
        return None if (words == 0xFFFFFFFF).all() else unpack_lanes(words)

    @cached_property
    def lane_waves(self) -> Array:
        return self.ids[:, None].repeat(self.shape[1], axis=1)

    @property
    def saturating(self) -> Array:
        """The FP16_OVFL mode bit, as [wave, 1]."""
        bit: Array = self.scalars[SATURATE, self.rows] != 0
        return bit

    def set_scalars(self, index: int, words: Array) -> None:
        self.scalars[index : index + len(words), self.rows] = words
        if index in (EXEC, EXEC + 1):
            vars(self).pop("active", None)

    def set_vectors(self, index: int | slice, words: Array, lanes: Array | None) -> None:
        if lanes is None:
            self.vectors[index, self.rows] = words
        else:
            self.vectors[index, self.rows] = np.where(lanes, words, self.vectors[index, self.rows])

    def among_active(self, lanes: Array) -> Array:
        return np.broadcast_to(lanes, self.shape) if self.active is None else lanes & self.active

    def forbid(self, lanes: Array, kind: Kind, detail: str) -> None:
        """Faults if any active lane is marked."""
        if lanes.any() and (marked := self.among_active(lanes)).any():
            raise Violation(kind, detail, int(self.ids[first(marked)]))

    def only(self, chosen: Array) -> "Waves":
        return self if chosen.all() else Waves(self.batch, self.ids[chosen], self.steps)

    def joined(self, other: "Waves") -> "Waves":
        return Waves(self.batch, np.union1d(self.ids, other.ids), max(self.steps, other.steps))
