"""The portable quantizers give the reference's bytes on every target."""

import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, checked_quantize, guarded_operand, on, quantize_problem
from harness.inputs import every_16_bit_value, special_rows, tie_rows, ties
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import journal, kernels, pin
from narrowgemm.testing import check_quantized
from narrowgemm_formats import FORMATS, ROUNDINGS

GROUPS, ROWS, GENERAL = "triton.quantize_groups", "triton.quantize_rows", "triton.quantize"
BUILT = [
    "int4:e4m3fn:1x128",
    "int4:e5m2:1x32",
    "e4m3fn:bfloat16:1xall",
    "int8:float16:3x48",
    "e5m2:e8m0:1x32",
    "e4m3fn:e8m0:128x128",
    "e2m1:e4m3fn:1x16",
    "int4:float16:1x32:zero_point",
    "int8:float32:3x48:zero_point",
]
K = 512


def kernel_for(format):
    rows, columns = ng.Format.of(format).block
    return GENERAL if rows not in (1, 128) or columns == 48 else GROUPS if columns else ROWS


@MACHINES
@pytest.mark.parametrize("format", [*FORMATS, *BUILT])
def test_ties_and_special_groups(machine, format):
    finite = tie_rows(ng.Format.of(format).element, K)
    for x in (finite, finite[:8], special_rows(K), torch.zeros(2, K)):
        checked_quantize(kernel_for(format), x.to(machine.device), format)


@MACHINES
@pytest.mark.parametrize("format", ["int4:e4m3fn:1x16", "int4:e5m2:1x16", "nvfp4"])
def test_every_16_bit_maximum_under_fp8_scales(machine, format):
    sizes = torch.arange(0, 1 << 15, 1 if machine.device == "cuda" else 7).to(torch.int16).view(torch.float16)
    x = torch.nn.functional.pad(sizes, (0, -len(sizes) % 32))[:, None] * torch.linspace(-1, 1, 16).half()
    checked_quantize(GROUPS, x.view(-1, K).to(machine.device), format)


@MACHINES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_every_16_bit_input(machine, format, dtype):
    x = every_16_bit_value(dtype, K)
    checked_quantize(kernel_for(format), x.to(machine.device), format)
    if ng.Format.of(format).per_tensor:
        checked_quantize(GENERAL, x.nan_to_num(0, 0, 0).to(machine.device), format)


@MACHINES
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_every_bf16_maximum_under_each_mx_rule(machine, format, rounding):
    sizes = torch.arange(1 << 15).to(torch.int16).view(torch.bfloat16)
    if machine.device == "cpu":
        sizes = torch.cat([sizes[:512], sizes[16128:16384], sizes[-512:]])
    x = (sizes[:, None] * torch.linspace(-1, 1, 32).bfloat16()).view(-1, K)
    checked_quantize(GROUPS, x.to(machine.device), format, rounding=rounding)


@MACHINES
@pytest.mark.parametrize("format", ["fp8_tensor", "bf8_row", "int8_tensor", "fp8_block128", "int4_group128", "mxfp4"])
def test_static_scales_saturate_and_mark_nan(machine, format):
    format = ng.Format.of(format)
    values = torch.cat([every_16_bit_value(dtype, K)[:128].float().view(-1) for dtype in (torch.bfloat16, torch.half)])
    near = ties(format.element)
    x = torch.cat([near, values[: len(values) - len(near)], values[-K:]]).view(-1, K)
    shape = format.scale_shape(x.shape)
    if format.scale == "e8m0":
        scales = [torch.full(shape, 127, dtype=torch.uint8), torch.randint(256, shape, dtype=torch.uint8)]
    else:
        scales = [torch.ones(shape), torch.rand(shape) + 0.01]
    for scale in scales:
        checked_quantize(GENERAL, x.to(machine.device), format, scale=scale.to(machine.device))


@MACHINES
def test_a_static_scale_of_any_value_divides_as_ieee_does(machine):
    """Scales that are already in `out` are never looked at by the host."""
    scales = torch.tensor([0, -0.0, -0.3, 1e-42, 3e-30, 3e38, torch.inf, torch.nan])
    x = every_16_bit_value(torch.bfloat16, K).view(-1)[::64].float().repeat(len(scales), 1).to(machine.device)
    out = ng.quantize(x, "bf8_row")
    out.scale.copy_(scales[:, None])
    with pin(GENERAL):
        check_quantized(ng.quantize(x, "bf8_row", scale=out.scale, out=out), x, scale=out.scale)


@MACHINES
@pytest.mark.parametrize("arrangement", ["padded", "shifted", "transposed", "stepped"])
@pytest.mark.parametrize("format", ["mxfp4", "fp8_row", "fp8_block128"])
def test_ragged_strided_batches_between_poison(machine, format, arrangement):
    x = guarded_operand(torch.randn(2, 131, 166, dtype=torch.bfloat16).to(machine.device), arrangement)
    x = x if format == "fp8_block128" else x[:, :5]
    checked_quantize(kernel_for(format), x, format)


@MACHINES
@pytest.mark.parametrize(
    ("format", "k"), [("mxfp4", 2), ("mxfp4", 2880), ("int8_row", 1), ("int8_row", 5000), ("fp8_tensor", 2900)]
)
def test_every_config(machine, format, k):
    kernel = next(kernel for kernel in kernels() if kernel.name == kernel_for(format))
    x = torch.randn(7, k).to(machine.device)
    for config in kernel.configs(quantize_problem(machine.target, format, 7, k)):
        checked_quantize(kernel.name, x, format, config=config)


@MACHINES
def test_rows_too_long_for_registers_take_the_general_kernel(machine):
    checked_quantize(GENERAL, torch.randn(2, 40000).to(machine.device), "fp8_row")


@MACHINES
def test_a_tiled_layout_is_made_from_the_plain_one(machine):
    q = checked_quantize(GROUPS, torch.randn(37, K).to(machine.device), "mxfp4", layout="aiter_gfx950")
    assert q.layout == "aiter_gfx950"


@MACHINES
@pytest.mark.parametrize("layout", ["aiter_gfx950_scales", "aiter_gfx1250_scales"])
def test_tiled_scales_are_written_in_place_with_their_padding(machine, layout):
    x = torch.randn(2, 37, 290, dtype=torch.bfloat16).to(machine.device)
    with journal() as ran:
        q = checked_quantize(GROUPS, x, "mxfp4", layout=layout)
    assert ran[0].problem.out.layout == layout
    assert torch.equal(q.scale, in_layout(q.plain(), layout).scale)


@on("sm90")
@pytest.mark.parametrize("format", ["fp8_row", "int8_row", "bf8_group128"])
def test_division_agrees_on_millions_of_near_ties(machine, format):
    """The kernels divide by a corrected reciprocal; only a quotient beside a tie could show an error."""
    element, largest = ng.Format.of(format).element, {"fp8_row": 448, "int8_row": 127, "bf8_group128": 57344}[format]
    near = ties(element)
    scales = (1 + torch.rand(1 << 17, 1)) * torch.exp2(torch.randint(-126, 100, (1 << 17, 1)).float())
    x = near[torch.randint(len(near), (len(scales), 128))] * scales
    x[:, :1] = largest * scales
    checked_quantize(kernel_for(format), x.cuda(), format)


@on("sm90")
@pytest.mark.parametrize("format", ["mxfp4", "fp8_row", "fp8_tensor"])
def test_more_than_2_to_the_32_elements(machine, format):
    pattern = torch.randn(3, 4096, dtype=torch.bfloat16, device="cuda")
    repeats = (1 << 20) // 3 + 1
    q = ng.quantize(pattern.repeat(repeats, 1), format)
    first = ng.QTensor.from_parts(q.data[:3], q.scale[:3], format)
    check_quantized(first, pattern)
    assert (q.data.view(torch.uint8).view(repeats, 3, -1) == first.data.view(torch.uint8)).all()
    assert (q.scale.view(-1, *first.scale.shape) == first.scale).all()
