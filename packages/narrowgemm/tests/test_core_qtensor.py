import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import narrowgemm as ng
import narrowgemm_reference as reference
from narrowgemm._tensor.arrays import to_reference
from narrowgemm.testing import check_quantized
from narrowgemm_formats import FORMATS, LAYOUTS


def same_bytes(ours, theirs):
    parts = zip((ours.data, ours.scale), (theirs.data, theirs.scale), strict=True)
    return all(torch.equal(left.view(torch.uint8), right.view(torch.uint8)) for left, right in parts)


@pytest.mark.parametrize(
    ("format", "dtype", "data", "scale"),
    [
        ("fp8_tensor", torch.float8_e4m3fn, 300, (1,)), ("bf8_row", torch.float8_e5m2, 300, (2, 130, 1)),
        ("int8_row", torch.int8, 300, (2, 130, 1)), ("fp8_group128", torch.float8_e4m3fn, 300, (2, 130, 3)),
        ("fp8_block128", torch.float8_e4m3fn, 300, (2, 2, 3)), ("int4_group128", torch.uint8, 150, (2, 130, 3)),
        ("mxfp4", torch.uint8, 150, (2, 130, 10)),
    ],
)  # fmt: skip
def test_plain_parts_have_the_documented_types_and_shapes(format, dtype, data, scale):
    q = ng.quantize(torch.randn(2, 130, 300), format)
    assert (q.shape, q.format, q.layout) == ((2, 130, 300), format, "plain")
    assert (q.data.dtype, q.data.shape, q.scale.shape) == (dtype, (2, 130, data), scale)
    assert q.scale.dtype == (torch.uint8 if format == "mxfp4" else torch.float32)


@pytest.mark.parametrize("format", [*FORMATS, "int4:e4m3fn:1x128", "int8:bfloat16:3x48"])
@pytest.mark.parametrize("shape", [(66,), (3, 2, 130, 66), (0, 66), (4, 0), (0, 3, 66)], ids=str)
def test_any_shape_quantizes_and_dequantizes_as_the_reference_does(format, shape):
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).bfloat16().requires_grad_()
    for _ in range(2):
        q = ng.quantize(x, format)
        check_quantized(q, x)
    for dtype, numpy_dtype in ((torch.float32, np.float32), (torch.float64, np.float64)):
        values = ng.dequantize(q, dtype).detach()
        np.testing.assert_array_equal(values, reference.dequantize(to_reference(q), numpy_dtype))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "int4:e5m2:1x32"])
def test_dequantize_reads_every_code_under_every_scale(format):
    format, codes = ng.Format.of(format), torch.arange(256, dtype=torch.uint8)
    q = ng.QTensor.from_parts(codes.expand(256, -1), codes[:, None].expand(-1, 8 * format.per_byte), format)
    np.testing.assert_array_equal(ng.dequantize(q), reference.dequantize(to_reference(q)))


def test_from_parts_shares_memory_whichever_way_types_are_spelled():
    q = ng.quantize(torch.randn(4, 64), "mxfp4")
    typed = ng.QTensor.from_parts(q.data.view(torch.float4_e2m1fn_x2), q.scale.view(torch.float8_e8m0fnu), "mxfp4")
    assert (typed.data.data_ptr(), typed.scale.data_ptr()) == (q.data.data_ptr(), q.scale.data_ptr())
    assert same_bytes(typed, q)
    transposed = torch.full((64, 4), 0x40, dtype=torch.uint8).T
    wrapped = ng.QTensor.from_parts(transposed, torch.arange(4.0), "fp8_row")
    assert (wrapped.data.data_ptr(), wrapped.data.stride()) == (transposed.data_ptr(), (1, 4))
    assert ng.dequantize(wrapped)[:, 0].tolist() == [0, 2, 4, 6]


def test_a_tensor_scale_may_be_a_scalar_or_one_for_each_matrix():
    ones = torch.ones(2, 3, 4, dtype=torch.int8)
    assert ng.dequantize(ng.QTensor.from_parts(ones, torch.tensor(3.0), "int8_tensor")).unique().tolist() == [3]
    each = torch.tensor([2.0, 5.0]).view(2, 1, 1)
    assert ng.dequantize(ng.QTensor.from_parts(ones, each, "int8_tensor"))[:, 2, 3].tolist() == [2, 5]
    assert ng.quantize(torch.full((2, 3, 4), 10.0), "int8_tensor", scale=each).data[:, 2, 3].tolist() == [5, 2]
    assert ng.quantize(torch.full((3, 4), 10.0), "int8_tensor", scale=0.5).data.unique().tolist() == [20]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(37, 330), (2, 5, 64)], ids=str)
def test_every_layout_is_undone_exactly_and_accepted_everywhere(layout, shape):
    x = torch.randn(shape)
    plain, q = ng.quantize(x, "mxfp4"), ng.quantize(x, "mxfp4", layout=layout)
    moved = pytree.tree_map(torch.clone, q).to("cpu")
    assert (moved.layout, moved.shape) == (layout, shape)
    assert same_bytes(moved.plain(), plain)
    assert same_bytes(ng.QTensor.from_parts(q.data, q.scale, "mxfp4", layout=layout, shape=shape).plain(), plain)
    assert same_bytes(ng.quantize(x, "mxfp4", scale=plain.scale, layout=layout), q)
    assert torch.equal(ng.dequantize(q), ng.dequantize(plain))
    for _ in range(2):
        assert torch.equal(ng.gemm(q, q), ng.gemm(plain, plain))


def test_aiters_reshaped_weights_need_their_shape():
    q = ng.quantize(torch.randn(32, 64), "fp8_row", layout="aiter_16x16")
    folded = q.data.view(2, 16 * 64)
    assert same_bytes(ng.QTensor.from_parts(folded, q.scale, "fp8_row", layout=q.layout, shape=(32, 64)), q)
    with pytest.raises(ValueError, match="pass shape="):
        ng.QTensor.from_parts(folded, q.scale, "fp8_row", layout=q.layout)


BYTES, X = torch.zeros(4, 32, dtype=torch.uint8), torch.zeros(4, 32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ng.quantize(X, "fp4"), ValueError, "'fp4'.*mxfp4"),
        (lambda: ng.quantize(X, torch.float8_e4m3fn), TypeError, "fp8_row"),
        (lambda: ng.quantize(X.int(), "fp8_row"), TypeError, "x is torch.int32; use torch.bfloat16"),
        (lambda: ng.quantize(X.numpy(), "fp8_row"), TypeError, "x is a ndarray"),
        (lambda: ng.quantize(X[0, 0], "fp8_row"), ValueError, r"\[..., K\]"),
        (lambda: ng.quantize(X[:, :31], "mxfp4"), ValueError, "K is 31.*even K"),
        (lambda: ng.quantize(X, "mxfp4", rounding="up"), ValueError, "rceil"),
        (lambda: ng.quantize(X, "fp8_row", rounding="even"), ValueError, "no e8m0"),
        (lambda: ng.quantize(X, "fp8_row", layout="shuffled"), ValueError, "aiter_16x16"),
        (lambda: ng.quantize(X, "fp8_row", layout="aiter_gfx950"), ValueError, "MX scales"),
        (lambda: ng.quantize(X, "fp8_row", scale=torch.ones(1, 4)), ValueError, r"takes \[4, 1\] or \[4\]"),
        (lambda: ng.quantize(X, "fp8_tensor", scale=0.0), ValueError, "positive"),
        (lambda: ng.quantize(X, "fp8_tensor", scale=torch.ones(1, device="meta")), ValueError, "one device"),
        (lambda: ng.QTensor.from_parts(BYTES, torch.ones(1), "fp8_row"), ValueError, r"takes \[4, 1\]"),
        (lambda: ng.QTensor.from_parts(BYTES, torch.ones(4).half(), "fp8_row"), TypeError, "use torch.float32"),
        (lambda: ng.QTensor.from_parts(BYTES.view(torch.float8_e4m3fnuz), X[0, 0], "fp8_tensor"), TypeError, "fnuz"),
        (lambda: ng.QTensor.from_parts(BYTES, BYTES[:2, :4], "mxfp4"), ValueError, r"takes \[4, 2\]"),
        (lambda: ng.QTensor.from_parts(BYTES, BYTES[:, :2], "mxfp4", shape=(4, 63)), ValueError, "even K"),
        (lambda: ng.QTensor.from_parts(BYTES, BYTES[:, :2], "mxfp4", shape=(4, 62)), ValueError, r"takes \[4, 31\]"),
        (lambda: ng.dequantize(X), TypeError, "QTensor"),
        (lambda: ng.quantize(X, "fp8_row").to(torch.float16), TypeError, "dequantize"),
    ],
)
def test_bad_input_says_what_would_work(call, error, message):
    with pytest.raises(error, match=message):
        call()
