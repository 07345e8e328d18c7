import pytest
import torch

import narrowgemm as ng
from narrowgemm.backend import journal

X, WEIGHT = torch.randn(6, 64), torch.randn(10, 64)
A, W = ng.quantize(X, "fp8_row"), ng.quantize(WEIGHT, "mxfp4")
INT8 = ng.quantize(X, "int8_row")


def product(a, w):
    return (ng.dequantize(a, torch.float64) if isinstance(a, ng.QTensor) else a.double()) @ ng.dequantize(
        w, torch.float64
    ).mT


@pytest.mark.parametrize("format", [None, "fp8_row", "fp8_tensor", "fp8_block128", "mxfp4"])
@pytest.mark.parametrize(
    ("a_shape", "w_shape"),
    [
        ((), ()),
        ((5,), ()),
        ((2, 3, 5), ()),
        ((3, 5), (3,)),
        ((5,), (3,)),
        ((2, 1, 5), (3,)),
        ((5,), (1,)),
        ((2, 5), (1, 1)),
    ],
    ids=str,
)
def test_leading_dimensions_broadcast_as_in_matmul(format, a_shape, w_shape):
    x, w = torch.randn(*a_shape, 64), ng.quantize(torch.randn(*w_shape, 7, 64), "fp8_block128")
    a, bias = ng.quantize(x, format) if format else x, torch.randn(*w_shape, 7)
    expected = product(a, w) + (bias.unsqueeze(-2) if w_shape else bias)
    for _ in range(2):
        torch.testing.assert_close(ng.gemm(a, w, bias=bias, out_dtype=torch.float32), expected.float())


def test_tensors_whose_leading_dimensions_do_not_fold_are_copied_on_every_call():
    for _ in range(2):
        x, out = torch.randn(3, 2, 64).transpose(0, 1), torch.empty(3, 2, 10).transpose(0, 1)
        assert ng.gemm(x, W, out=out) is out
        torch.testing.assert_close(out, product(x, W).float())
        torch.testing.assert_close(ng.gemm(x, W), product(x, W).float())


def test_the_output_type_follows_out_then_a_then_bf16():
    assert ng.gemm(A, W).dtype == torch.bfloat16
    assert ng.gemm(X.half(), W).dtype == torch.float16
    assert ng.gemm(X.half(), W, out=torch.empty(6, 10)).dtype == torch.float32
    assert torch.equal(ng.gemm(INT8, INT8, out_dtype=torch.int32), INT8.data.int() @ INT8.data.int().T)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 32), (3, 0, 32), (3, 4, 0), (0, 0, 0)])
def test_empty_sizes_launch_nothing_and_give_the_bias(m, n, k):
    a, w, bias = ng.quantize(torch.ones(m, k), "fp8_row"), ng.quantize(torch.ones(n, k), "mxfp4"), torch.randn(n)
    with journal() as ran:
        assert torch.equal(
            ng.gemm(a, w, bias=bias, activation="relu", out_dtype=torch.float32), bias.relu().expand(m, n)
        )
        assert torch.equal(ng.gemm(a, w), torch.zeros(m, n, dtype=torch.bfloat16))
    assert (ran, ng.explain(a, w).kernel) == ([], "empty")


def test_parameters_and_inference_mode_are_accepted():
    bias = torch.nn.Parameter(torch.randn(10))
    y = ng.gemm(X.clone().requires_grad_(), W, bias=bias)
    with torch.inference_mode():
        assert torch.equal(ng.gemm(X, W, bias=bias), y)
    assert y.requires_grad


def test_batch_invariant_rows_keep_their_bits():
    x, w = torch.randn(70, 2048), ng.quantize(torch.randn(33, 2048), "int4_group128")
    assert torch.equal(ng.gemm(x[41:42], w, batch_invariant=True), ng.gemm(x, w, batch_invariant=True)[41:42])


LONG = ng.QTensor.from_parts(torch.zeros(1, 1, dtype=torch.int8).expand(6, 1 << 17), torch.ones(6), "int8_row")


@pytest.mark.parametrize(
    ("a", "w", "options", "error", "message"),
    [
        (A, WEIGHT, {}, TypeError, "w is a Tensor; use a QTensor"),
        (X.double(), W, {}, TypeError, "torch.float64; use torch.bfloat16"),
        (A.data, W, {}, TypeError, "if not a QTensor"),
        (X[:, :32], W, {}, ValueError, "same K"),
        (X.expand(2, -1, -1), ng.quantize(WEIGHT.expand(3, -1, -1), "mxfp4"), {}, ValueError, "broadcast"),
        (A, W, {"bias": torch.ones(6)}, ValueError, r"bias has shape \[6\]; use \[10\]"),
        (A, W, {"bias": torch.ones(10).int()}, TypeError, "bias is torch.int32"),
        (A, W, {"bias": torch.ones(10, device="meta")}, ValueError, "bias is on meta but w is on cpu"),
        (A, W, {"activation": "gelu"}, ValueError, "gelu_tanh"),
        (A, W, {"out_dtype": torch.int8}, TypeError, "use torch.bfloat16"),
        (A, W, {"out_dtype": torch.float16}, TypeError, "make them agree"),
        (A, INT8, {}, ValueError, r"out has shape \[6, 10\]; use \[6, 6\]"),
    ],
)
def test_bad_input_raises_before_any_launch_and_leaves_out_alone(a, w, options, error, message):
    out = torch.full((6, 10), -7.0)
    for call in (ng.gemm, ng.explain):
        with journal() as ran, pytest.raises(error, match=message):
            call(a, w, out=out, **options)
    assert (ran, out.unique().tolist()) == ([], [-7])


def test_int32_output_and_long_int8_sums_have_limits():
    with pytest.raises(TypeError, match="two int8 operands"):
        ng.gemm(A, W, out_dtype=torch.int32)
    with pytest.raises(ValueError, match="leave out bias"):
        ng.gemm(INT8, INT8, out_dtype=torch.int32, activation="relu")
    with pytest.raises(ValueError, match="K below 131072"):
        ng.gemm(LONG, LONG)


def test_an_out_that_overlaps_is_refused_even_after_a_like_call_was_fine():
    buffer = torch.randn(6, 128)
    x, before = buffer[:, :64], buffer.clone()
    torch.testing.assert_close(ng.gemm(x, W, out=buffer[:, 64:74]), product(before[:, :64], W).float())
    before = buffer.clone()
    with pytest.raises(ValueError, match="out overlaps a"):
        ng.gemm(x, W, out=buffer[:, 60:70])
    with pytest.raises(ValueError, match="out overlaps bias"):
        ng.gemm(X, W, bias=buffer[5, :10], out=buffer[:, :10])
    with pytest.raises(ValueError, match="out overlaps a_scale"):
        ng.gemm(ng.QTensor.from_parts(A.data, buffer[:, 9], "fp8_row"), W, out=buffer[:, :10])
    with pytest.raises(ValueError, match="overlaps itself"):
        ng.gemm(X, W, out=buffer[0, :10].expand(6, 10))
    assert torch.equal(buffer, before)


def test_cpu_tensors_run_on_the_reference_and_prepare_leaves_them_alone():
    with journal() as ran:
        ng.gemm(ng.quantize(X, "fp8_row"), W)
    assert [choice.kernel.name for choice in ran] == ["reference.quantize", "reference.gemm"]
    assert ng.explain(A, W).backend == "reference"
    assert ng.prepare(W, activations="fp8_row") is W


def test_use_checks_its_names_nests_and_unwinds():
    for options, message in (({"target": "mi300"}, "gfx950"), ({"backend": "cuda"}, "gluon")):
        with pytest.raises(ValueError, match=message):
            ng.use(**options)
    with ng.use(target="gfx950"), ng.use(backend="reference"):
        assert (ng.explain(A, W).target, ng.explain(A, W).backend) == ("gfx950", "reference")
    with (
        pytest.raises(ValueError, match="no installed kernel serves this call on the CPU with back end 'gluon'"),
        ng.use(backend="gluon"),
    ):
        ng.gemm(A, W)
    assert ng.explain(A, W).target is None


@pytest.mark.parametrize("activations", ["bfloat16", None, torch.int8])
def test_prepare_says_how_to_ask_for_float_activations(activations):
    with pytest.raises((TypeError, ValueError), match=r"activations is .*torch\.bfloat16"):
        ng.prepare(W, activations=activations)
