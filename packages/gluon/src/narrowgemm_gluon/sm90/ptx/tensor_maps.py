"""What TMA can do given the address of a descriptor's tensor map, which Gluon does not tell.

A tensor map is one of the kernel's parameters, and PTX names those by the kernel and their number.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _with_map(kernel: str, number: int, program: str) -> str:
    return f"{{ .reg .b64 map; mov.u64 map, {kernel}_param_{number}; cvta.param.u64 map, map; {program} }} // $0\n"


@gluon.constexpr_function
def map_prefetches(kernel: str, *leading: Any) -> str:
    """For the descriptors among a kernel's `leading` arguments, of which none may be a tuple.

    A descriptor is passed as its map, its shape and its strides, and a constant is not passed.
    """
    program, number = "", 0
    for argument in leading:
        if hasattr(argument, "block_shape"):
            program += _with_map(kernel, number, "prefetch.tensormap [map];")
            number += 1 + 2 * len(argument.block_shape)
        number += isinstance(argument, gl.tensor)
    return program


@gluon.jit
def prefetch_maps(PREFETCHES: gl.constexpr) -> None:
    """Otherwise the first transfer by each map would wait for it, one after another."""
    gl.inline_asm_elementwise(PREFETCHES, "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _multicast(kernel: str) -> Any:
    load = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    setup = ".reg .pred leads; .reg .b16 both; mov.b16 both, 3; elect.sync _|leads, -1;"
    return _with_map(kernel, 0, f"{setup} @leads {load} [$1], [map, {{$2, $3}}], [$4], both;")


@gluon.jit
def multicast(KERNEL: gl.constexpr, row: gl.tensor, column: gl.tensor, full: gl.tensor, to: gl.tensor) -> None:
    """One warp loads a box by the kernel's first argument, to the address `to` in both blocks of its cluster.

    The bytes arrive on each one's barrier `full`.
    """
    gl.inline_asm_elementwise(_multicast(KERNEL), "=r,r,r,r,r,~{memory}", [to, column, row, full], gl.int32, False, 1)
