"""Tokens' group scales, carried in the pipeline's stages.

A consumer thread meets a quarter of a tile's tokens, and has no registers in which to load their scales ahead. So in
tiles of `grouped`, the producer decodes each K tile's scales to float32 and leaves them in the stage's last atom.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.elements import decode

from ..ptx.fragments import CHUNK, column_indices
from ..ptx.pipeline import ATOM_ROWS, Pipeline, PipelineState, shared_address
from ..ptx.warp import LANES, thread
from .scales import ColumnCodes, Strided, addresses
from .scheduler import Tile

# The warp's lanes meet before one of them arrives on the stage's barrier.
_STORE = gl.constexpr("st.shared.b32 [$1], $2; bar.warp.sync -1; // $0")


@gluon.jit
def _last_atom(pipeline: Pipeline, state: PipelineState) -> gl.tensor:
    return shared_address(pipeline, state.stage + 1, -ATOM_ROWS)


@gluon.jit
def token_scale_rows(scales: Strided, tile: Tile, TRAITS: gl.constexpr) -> gl.tuple:
    """Where the scales start of the tokens that this producer thread serves. Past the limit it repeats the last."""
    THREADS: gl.constexpr = LANES * gl.num_warps()
    rows: gl.tuple = ()
    for i in gl.static_range((TRAITS.width + THREADS - 1) // THREADS):
        token = gl.minimum(tile.column + gl.minimum(i * THREADS + thread(), TRAITS.width - 1), tile.column_limit - 1)
        rows += (addresses(scales, tile.matrix, gl.to_tensor(0), token, TRAITS.columns.block),)
    return rows


@gluon.jit
def load_token_scales(scales: Strided, rows: gl.tuple, k_tile: gl.tensor) -> gl.tuple:
    return [gl.load(row + gl.to_tensor(k_tile).to(gl.int64) * scales.group_stride) for row in rows]


@gluon.jit
def store_token_scales(pipeline: Pipeline, state: PipelineState, codes: gl.tuple, TYPE: gl.constexpr) -> None:
    """Into a stage that is empty, before the producer arrives on it."""
    for i in gl.static_range(len(codes)):
        at = _last_atom(pipeline, state) + 4 * (i * LANES * gl.num_warps() + thread())
        bits = decode(codes[i], TYPE).to(gl.int32, bitcast=True)
        gl.inline_asm_elementwise(_STORE, "=r,r,r,~{memory}", [at, bits], gl.int32, False, 1)


@gluon.constexpr_function
def _load_pair(chunk: int) -> str:
    return f"ld.shared.v2.b32 {{$0, $1}}, [$2 + {4 * CHUNK.value * chunk}];"


@gluon.jit
def read_token_scales(pipeline: Pipeline, state: PipelineState, accumulator: gl.tuple) -> ColumnCodes:
    """For each chunk of an accumulator, from a full stage. A thread's two columns are adjacent."""
    at = _last_atom(pipeline, state) + 4 * column_indices(accumulator[0])
    codes: gl.tuple = ()
    for i in gl.static_range(len(accumulator)):
        codes += (gl.inline_asm_elementwise(_load_pair(i), "=r,=r,r,r,~{memory}", [at], gl.int32, False, 2),)
    return ColumnCodes(gl.to_tensor(0), codes)
