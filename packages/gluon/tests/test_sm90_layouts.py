import pytest
import torch

import narrowgemm as ng
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm_formats import DoesNotFitError
from narrowgemm_gluon.sm90.weight_layouts import LAYOUTS, MXFP4_FOR_BF16, MXFP4_FOR_FP8

each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)


def random_weight(layout, shape):
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    if "int4" in layout.name:
        return ng.QTensor.from_parts(
            data, torch.rand(ng.Format.of("int4_group128").scale_shape(shape)), "int4_group128"
        )
    scale = torch.randint(240, (*shape[:-1], 1)) + torch.randint(12, ng.Format.of("mxfp4").scale_shape(shape))
    return ng.QTensor.from_parts(data, scale.to(torch.uint8), "mxfp4")


@each_layout
@pytest.mark.parametrize("shape", [(1, 2), (64, 128), (65, 1002), (2, 3, 37, 96)], ids=str)
def test_plain_gives_back_every_byte(layout, shape):
    w = random_weight(layout, shape)
    if w.format == "mxfp4" and shape[-1] > 64:
        w.data[..., 16:32], w.scale[..., 1] = 0x88, 0
        w.data[..., 0, :] = 0
    plain = in_layout(w, layout.name).plain()
    assert torch.equal(plain.data, w.data)
    assert torch.equal(plain.scale, w.scale)


@each_layout
@pytest.mark.parametrize(
    "shape", [(7168, 16384), (2112, 7168), (13824, 5120), (4096, 4096), (24576, 1536), (2880, 2880)], ids=str
)
def test_a_prepared_weight_is_within_2_percent_of_the_plain_one(layout, shape):
    format = ng.Format.of("int4_group128" if "int4" in layout.name else "mxfp4")
    data, scale = layout.stored_shapes(format, shape)
    scale_bytes = torch.Size(format.scale_shape(shape)).numel() * (1 if format == "mxfp4" else 4)
    prepared = torch.Size(data).numel() + (torch.Size(scale).numel() if scale else scale_bytes)
    assert prepared <= 1.02 * (shape[0] * shape[1] // 2 + scale_bytes)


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
