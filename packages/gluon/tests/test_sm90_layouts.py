import math

import pytest
import torch

import narrowgemm as ng
from narrowgemm._tensor.dtypes import STORAGE, as_bytes
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm_formats import DoesNotFitError
from narrowgemm_gluon.sm90.weight_layouts import LAYOUTS, MXFP4_FOR_BF16, MXFP4_FOR_FP8, NVFP4_FOR_BF16

FORMATS = ("mxfp4", "nvfp4", "int4_group128", "int4:float32:1x32", "int4:bfloat16:1x64:zero_point", "int4:e4m3fn:1x32")

each_layout = pytest.mark.parametrize(
    ("layout", "format"),
    [
        pytest.param(layout, format, id=f"{layout.name}-{format}")
        for layout in LAYOUTS
        for format in map(ng.Format.of, FORMATS)
        if layout.holds(format)
    ],
)


def random_weight(format, shape):
    data, groups = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8), format.scale_shape(shape)
    if format == "mxfp4":
        scale = torch.randint(240, (*shape[:-1], 1)) + torch.randint(12, groups)
        return ng.QTensor.from_parts(data, scale.to(torch.uint8), format)
    if format == "nvfp4":
        scale = (torch.arange(math.prod(groups)) % 127).to(torch.uint8).view(groups)
        return ng.QTensor.from_parts(data, scale, format, global_scale=torch.rand(1))
    zero_point = torch.randint(-8, 8, groups, dtype=torch.int8) if format.zero_point else None
    return ng.QTensor.from_parts(data, torch.randn(groups).to(STORAGE[format.scale]), format, zero_point=zero_point)


@each_layout
@pytest.mark.parametrize("shape", [(1, 2), (64, 128), (65, 1002), (2, 3, 37, 96)], ids=str)
def test_plain_gives_back_every_byte(layout, format, shape):
    w = random_weight(format, shape)
    if format == "mxfp4" and shape[-1] > 64:
        w.data[..., 16:32], w.scale[..., 1] = 0x88, 0
        w.data[..., 0, :] = 0
    packed = in_layout(w, layout.name)
    rebuilt = ng.QTensor.from_parts(format=format, layout=layout.name, shape=shape, **packed.parts)
    for name, part in rebuilt.plain().parts.items():
        assert torch.equal(as_bytes(part), as_bytes(w.parts[name])), name


@each_layout
@pytest.mark.parametrize(
    "shape", [(7168, 16384), (2112, 7168), (13824, 5120), (4096, 4096), (24576, 1536), (2880, 2880)], ids=str
)
def test_a_prepared_weight_is_within_2_percent_of_the_plain_one(layout, format, shape):
    data, scale = layout.stored_shapes(format, shape)
    size, groups = STORAGE[format.scale].itemsize, format.scale_shape(shape)
    prepared = math.prod(data) + size * math.prod(scale or groups)
    assert prepared <= 1.02 * (math.prod(shape) // 2 + size * math.prod(groups))


@pytest.mark.parametrize("code", [0x7F, 0x80, 0xB8, 0xFF], ids=["nan", "-0", "-1", "-nan"])
def test_nvfp4_with_a_negative_or_nan_scale_does_not_fit(code):
    w = random_weight(ng.Format.of("nvfp4"), (5, 64))
    w.scale.view(torch.uint8)[3, 2] = code
    with pytest.raises(DoesNotFitError, match="row 3 has a negative or NaN scale"):
        in_layout(w, NVFP4_FOR_BF16.name)


@pytest.mark.parametrize(
    ("layout", "codes", "fits"),
    [
        (MXFP4_FOR_FP8, (100, 111), True), (MXFP4_FOR_FP8, (100, 112), False), (MXFP4_FOR_FP8, (249, 254), True),
        (MXFP4_FOR_FP8, (250, 250), False), (MXFP4_FOR_FP8, (249, 255), False), (MXFP4_FOR_BF16, (0, 128), True),
        (MXFP4_FOR_BF16, (0, 129), False), (MXFP4_FOR_BF16, (126, 254), True), (MXFP4_FOR_BF16, (200, 255), False),
    ],
)  # fmt: skip
def test_the_window_of_scales(layout, codes, fits):
    w = ng.QTensor.from_parts(
        torch.full((1, 32), 0x17, dtype=torch.uint8), torch.tensor([codes], dtype=torch.uint8), "mxfp4"
    )
    if fits:
        assert torch.equal(in_layout(w, layout.name).plain().scale, w.scale)
    else:
        with pytest.raises(DoesNotFitError, match=f"row 0 has scale codes from {codes[0]} to {codes[1]}"):
            in_layout(w, layout.name)
