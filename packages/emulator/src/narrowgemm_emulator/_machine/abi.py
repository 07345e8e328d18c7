"""What the runtime and the hardware set up before a kernel's first instruction."""

import math
import struct

import numpy as np

from .._assembly import Kernel, Slot
from .._errors import Unsupported
from .._records import Triple
from .._targets import Target
from .address_space import AddressSpace
from .arrays import Array
from .state import EXEC, SATURATE, TTMP, Batch, pack_lanes
from .views import view_of

_MODELLED_MODES = {
    "float_round_mode_32": 0,
    "float_round_mode_16_64": 0,
    "float_denorm_mode_32": 3,
    "float_denorm_mode_16_64": 3,
    "dx10_clamp": 1,
    "ieee_mode": 1,
    "tg_split": 0,
    "uses_dynamic_stack": 0,
    "user_sgpr_private_segment_buffer": 0,
    "user_sgpr_flat_scratch_init": 0,
    "user_sgpr_private_segment_size": 0,
    "system_sgpr_workgroup_info": 0,
}


def check_modes(kernel: Kernel, target: Target) -> None:
    if kernel.target not in (None, target.name):
        raise ValueError(f"{kernel.name} was compiled for {kernel.target}, but the target is {target.name}")
    for name, modelled in (_MODELLED_MODES | {"wavefront_size32": int(target.lanes == 32)}).items():
        if kernel.descriptor.get(name, modelled) != modelled:
            raise Unsupported(
                f"{kernel.name} sets .amdhsa_{name} {kernel.descriptor[name]}; only {modelled} is modelled"
            )


def _natural_slots(arguments: list[bytes]) -> list[Slot]:
    slots, end = [], 0
    for value in arguments:
        end += -end % math.gcd(len(value), 8)
        slots.append(Slot("by_value", end, len(value)))
        end += len(value)
    return slots


def _argument_block(kernel: Kernel, arguments: list[bytes], grid: Triple, block: Triple, lds_bytes: int) -> Array:
    parameters = _natural_slots(arguments) if kernel.slots is None else kernel.parameters
    given, wanted = [len(value) for value in arguments], [slot.size for slot in parameters]
    if given != wanted:
        raise ValueError(f"{kernel.name} takes arguments of {wanted} bytes, but got {given}")
    hidden = {"hidden_dynamic_lds_size": lds_bytes}
    hidden["hidden_grid_dims"] = max(axis + 1 for axis in range(3) if axis == 0 or grid[axis] * block[axis] > 1)
    for axis, groups, threads in zip("xyz", grid, block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": groups, f"hidden_group_size_{axis}": threads}
    # Compilers widen loads of the last arguments, which the runtime's padding allows.
    data = bytearray(max((slot.offset + slot.size for slot in kernel.slots or parameters), default=0) + 64)
    for slot in kernel.slots or ():
        data[slot.offset : slot.offset + slot.size] = hidden.get(slot.kind, 0).to_bytes(slot.size, "little")
    for slot, value in zip(parameters, arguments, strict=True):
        data[slot.offset : slot.offset + slot.size] = value
    return np.frombuffer(bytes(data), np.uint8)


class Entry:
    """The registers with which every wave of a launch starts."""

    def __init__(
        self, kernel: Kernel, arguments: list[bytes], space: AddressSpace, grid: Triple, block: Triple, lds_bytes: int
    ) -> None:
        self._descriptor, self._block = kernel.descriptor, block
        data = _argument_block(kernel, arguments, grid, block, lds_bytes)
        threads = [groups * size % (1 << 32) for groups, size in zip(grid, block, strict=True)]
        packet = np.frombuffer(struct.pack("<4x3H2x3I40x", *block, *threads), np.uint8)
        pointers = {
            "dispatch_ptr": space.place("<dispatch packet>", view_of(packet)),
            "queue_ptr": 0,
            "kernarg_segment_ptr": space.place("<kernel arguments>", view_of(data)),
            "dispatch_id": 0,
        }
        wanted = [value for name, value in pointers.items() if self._descriptor.get(f"user_sgpr_{name}")]
        begin = 4 * self._descriptor.get("user_sgpr_kernarg_preload_offset", 0)
        preloaded = data[begin : begin + 4 * self._descriptor.get("user_sgpr_kernarg_preload_length", 0)]
        self._user = np.concatenate([np.array(wanted, np.uint64).view(np.uint32), preloaded.view(np.uint32)])

    def start(self, batch: Batch, workgroups: Array) -> None:
        """`workgroups` is [workgroup, axis]."""
        scalars, lanes = batch.scalars, batch.target.lanes
        x, y, z = ids = workgroups.repeat(batch.waves_per_group, axis=0).T[:, :, None]
        wave = np.arange(scalars.shape[1])[:, None] % batch.waves_per_group
        thread = wave * lanes + np.arange(lanes)
        width, height, _ = self._block
        batch.vectors[0] = thread % width | thread // width % height << 10 | thread // (width * height) << 20
        scalars[: len(self._user)] = self._user[:, None, None]
        scalars[EXEC : EXEC + 2] = 0
        scalars[EXEC : EXEC + lanes // 32] = pack_lanes(thread < math.prod(self._block))
        scalars[SATURATE] = self._descriptor.get("fp16_overflow", 0)
        if batch.target.gfx950:
            asked = [bool(self._descriptor.get(f"system_sgpr_workgroup_id_{axis}", axis == "x")) for axis in "xyz"]
            begin = self._descriptor.get("user_sgpr_count", len(self._user))
            scalars[begin : begin + sum(asked)] = ids[asked]
        else:
            scalars[TTMP + 6] = 0  # the position in a cluster
            scalars[TTMP + 7], scalars[TTMP + 8], scalars[TTMP + 9] = y | z << 16, wave << 25, x
