"""In decode, the last tile of a ragged M is pulled back to end at M, and the tile before it stores that much less.

TMA takes several times as long to fill a row past a tensor's end as to load one. A tile is TOKENS along M.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def pulled_back(
    corner: gl.tuple, rows: gl.tensor, columns: gl.tensor, TOKENS: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    matrix, row, column = corner
    if MODE.pulls_back and MODE.swapped:
        row = gl.minimum(row, gl.maximum(rows - TOKENS, 0))
    elif MODE.pulls_back:
        column = gl.minimum(column, gl.maximum(columns - TOKENS, 0))
    return matrix, row, column


@gluon.jit
def stored_sides(sides: gl.tuple, corner: gl.tuple, TOKENS: gl.constexpr, MODE: gl.constexpr) -> gl.tuple:
    """`sides`, with M where the last tile starts unless this is that tile."""
    rows, columns, K = sides
    tokens = rows if MODE.swapped else columns
    if MODE.pulls_back:
        inner = corner[1 if MODE.swapped else 2] < tokens[2] - TOKENS
        tokens = (tokens[0], tokens[1], gl.where(inner, tokens[2] - TOKENS, tokens[2]))
    return (tokens, columns, K) if MODE.swapped else (rows, tokens, K)
