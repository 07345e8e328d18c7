"""Whether and how TMA can address a batch of plain matrices."""

from narrowgemm.backend import View


def rows_between_matrices(view: View) -> int | None:
    """Rows from one matrix's start to the next's; None unless all are rows of one aligned 2-D tensor."""
    between, pitch = view.strides[:2]
    if not view.rows_aligned or pitch < view.shape[2] or between % pitch:
        return None
    rows = between // pitch
    return rows if rows * view.shape[0] < 1 << 30 else None
