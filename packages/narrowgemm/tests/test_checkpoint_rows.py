"""Stacking, fusing and splitting a checkpoint's quantized weights keeps every value."""

import pytest
import torch

import narrowgemm as ng
from narrowgemm._checkpoints.rows import gather_rows
from narrowgemm._checkpoints.weights import Weight

ZERO_POINT = "int4:float32:1x32:zero_point"
ROWS = {
    "stacked": torch.arange(64).view(4, 16),
    "stacked in pairs": torch.arange(64).view(2, 32),
    "interleaved": torch.arange(64).view(2, 2, 16).mT.flatten(1),
    "split within a block": torch.arange(20, 30),
    "shuffled": torch.randperm(64, generator=torch.Generator().manual_seed(0)),
}


def weights(*formats):
    random = torch.Generator().manual_seed(0)
    matrices = [torch.randn(16, 96, generator=random) * 3**number + 1 for number in range(4)]
    return [Weight(ng.quantize(x, formats[number % len(formats)])) for number, x in enumerate(matrices)]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    "formats",
    [
        ["fp8_tensor"],
        ["fp8_tensor", "fp8_row"],
        ["e4m3fn:float32:8x64"],
        ["e4m3fn:float32:12x32"],
        ["mxfp4"],
        ["nvfp4"],
        [ZERO_POINT],
        ["int4:float32:1x32", ZERO_POINT],
    ],
    ids=" and ".join,
)
def test_each_row_keeps_its_values(formats, rows):
    given = weights(*formats)
    expected = torch.cat([ng.dequantize(weight.values) for weight in given])[ROWS[rows]]
    assert torch.equal(ng.dequantize(gather_rows(given, ROWS[rows]).values), expected)


@pytest.mark.parametrize(
    ("format", "rows", "result"),
    [
        ("fp8_tensor", "stacked", "fp8_tensor"),
        ("fp8_tensor", "stacked in pairs", "fp8_row"),
        ("e4m3fn:float32:8x128", "stacked in pairs", "e4m3fn:float32:8x128"),
        ("e4m3fn:float32:8x128", "interleaved", "fp8_group128"),
    ],
)
def test_a_format_changes_only_where_it_must(format, rows, result):
    assert gather_rows(weights(format), ROWS[rows]).values.format == result


def test_unlike_weights_are_refused():
    with pytest.raises(ValueError, match="floats x fp8_row and floats x mxfp4"):
        gather_rows(weights("fp8_row", "mxfp4"), ROWS["stacked"])
