"""The general GEMM is right for every pair of formats, on every target."""

import itertools

import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, checked_gemm, exact_operand, gemm_problem, guarded_operand, on, random_operand
from narrowgemm.backend import journal, kernels, pin
from narrowgemm_formats import FORMATS

KERNEL = "triton.gemm"
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
NAMES = list(FORMATS)
EACH_FORMAT_ON_EACH_SIDE = [
    *zip(NAMES, NAMES[5:] + NAMES[:5], strict=True),
    *[("fp8_row", "mxfp4"), ("int8_row", "int8_tensor"), ("fp8_group128", "fp8_block128"), ("mxfp4", "mxfp4")],
    *[(torch.bfloat16, "mxfp4"), (torch.float16, "mxfp4"), (torch.float32, "int4_group128")],
    *[("int4:e4m3fn:1x128", "e5m2:bfloat16:3x48"), ("int8:float16:1x32", "int8_row"), (torch.half, "e4m3fn:e8m0:8x16")],
]
M, N, K = 35, 131, 294


def operands(machine, a, w, m=M, n=N, k=K, make=random_operand):
    return guarded_operand(make(a, (m, k), machine.device)), guarded_operand(make(w, (n, k), machine.device))


def pair_cases():
    """In CI a card takes the whole sample, and the two emulators take turns at it."""
    pairs = dict.fromkeys([*EACH_FORMAT_ON_EACH_SIDE, *itertools.product(NAMES + FLOATS, NAMES)])
    for (turn, machine), (index, pair) in itertools.product(enumerate(MACHINES.args[1]), enumerate(pairs)):
        has_turn = machine.values[0].device == "cuda" or index % 2 == turn % 2
        marks = [*machine.marks, *[pytest.mark.exhaustive] * (not has_turn or pair not in EACH_FORMAT_ON_EACH_SIDE)]
        yield pytest.param(*machine.values, *pair, id=f"{pair[0]}-{pair[1]}-{machine.id}", marks=marks)


@pytest.mark.parametrize(("machine", "a_kind", "w_kind"), list(pair_cases()), indirect=["machine"])
def test_pair_is_within_its_bound_and_exact_on_small_integers(machine, a_kind, w_kind):
    checked_gemm(KERNEL, *operands(machine, a_kind, w_kind), out_dtype=torch.float32)
    a, w = operands(machine, a_kind, w_kind, make=exact_operand)
    values = ng.dequantize(a) if isinstance(a, ng.QTensor) else a.float()
    y = checked_gemm(KERNEL, a, w, out_dtype=torch.float32)
    assert torch.equal(y.double(), values.double() @ ng.dequantize(w).double().T)


@on("gfx950", "gfx1250")
def test_a_kernel_that_spills_scalar_registers_has_no_buffer_descriptors(machine):
    a, w = operands(machine, "fp8_block128", "int8_row")
    with journal() as ran:
        checked_gemm(KERNEL, a, w, out_dtype=torch.float32)
    assert "buffer_load" not in ran[0].plan.launches[0].compile(machine.target).asm["amdgcn"]


@MACHINES
@pytest.mark.parametrize("a_kind", ["fp8_row", torch.float16], ids=str)
@pytest.mark.parametrize("w_kind", ["mxfp4", "int4_group128"])
def test_one_hot_rows_give_the_weight(machine, a_kind, w_kind):
    picked = torch.randperm(K)[:M]
    eye, w = torch.eye(K)[picked].to(machine.device), random_operand(w_kind, (N, K), machine.device)
    a = eye.to(a_kind) if isinstance(a_kind, torch.dtype) else ng.quantize(eye, a_kind)
    y = checked_gemm(KERNEL, a, w, out_dtype=torch.float32)
    torch.testing.assert_close(y, ng.dequantize(w).T[picked], rtol=4 * 2**-23, atol=0)


@MACHINES
@pytest.mark.parametrize(
    ("activation", "out_dtype", "bias_dtype"),
    [
        ("relu", torch.bfloat16, torch.float32),
        ("silu", torch.half, torch.half),
        ("gelu_tanh", torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_bias_and_activation_keep_a_nan_to_its_row_and_column(machine, activation, out_dtype, bias_dtype):
    a, w = operands(machine, "fp8_row", "mxfp4")
    a.scale.mul_(0.01)[3], w.scale[7, 2] = float("nan"), 255
    bias = guarded_operand(torch.randn(N).to(machine.device, bias_dtype), "stepped")
    y = checked_gemm(KERNEL, a, w, bias=bias, activation=activation, out_dtype=out_dtype).cpu()
    assert torch.equal(y.isnan(), (torch.arange(M) == 3)[:, None] | (torch.arange(N) == 7))


@MACHINES
@pytest.mark.parametrize("arrangement", ["padded", "shifted", "transposed", "stepped"])
def test_any_strides(machine, arrangement):
    a, w = (guarded_operand(operand, arrangement) for operand in operands(machine, "fp8_group128", "mxfp4"))
    checked_gemm(KERNEL, a, w, out_arrangement=arrangement)


@MACHINES
def test_every_config_on_both_sides_of_its_edges(machine):
    kernel = next(kernel for kernel in kernels() if kernel.name == KERNEL)
    for tile in kernel.configs(gemm_problem(machine.target, "mxfp8", "mxfp4", M, N, K)):
        for m, n, k in ((tile.m + 1, tile.n - 1, 3 * tile.k + 2), (1, tile.n + 1, 2), (9 * tile.m - 1, 3, tile.k - 2)):
            checked_gemm(KERNEL, *operands(machine, "mxfp8", "mxfp4", m, n, k), config=tile)


@MACHINES
def test_batches_broadcast_with_a_bias_and_a_scale_for_each_matrix(machine):
    a = random_operand("fp8_block128", (2, 1, 5, K), machine.device)
    w = random_operand("bf8_tensor", (3, 9, K), machine.device)
    w = ng.QTensor.from_parts(w.data, torch.rand(3, 1, 1).to(machine.device), "bf8_tensor")
    checked_gemm(KERNEL, a, w, bias=torch.randn(3, 9).to(machine.device))


@MACHINES
def test_raw_int8_product_reads_minus_128(machine):
    data = torch.randint(-128, 128, (M + N, K), dtype=torch.int8).to(machine.device)
    data[0] = data[M] = -128
    a, w = (
        ng.QTensor.from_parts(part, torch.rand(len(part)).to(part.device), "int8_row") for part in data.split([M, N])
    )
    assert checked_gemm(KERNEL, a, w, out_dtype=torch.int32)[0, 0] == 128 * 128 * K


@MACHINES
@pytest.mark.parametrize(
    ("a_kind", "w_kind"), [("fp8_row", "mxfp4"), ("fp8_group128", "fp8_block128"), ("int8_row", "int8_tensor")]
)
def test_only_the_true_product_need_be_in_range(machine, a_kind, w_kind):
    for a_size, w_size in ((2.0**120, 2.0**-105), (2.0**-105, 2.0**120), (2.0**-60, 2.0**-60)):
        x, weight = (size * (1 + torch.rand(rows, K)).to(machine.device) for size, rows in ((a_size, M), (w_size, N)))
        a, w = guarded_operand(ng.quantize(x, a_kind)), guarded_operand(ng.quantize(weight, w_kind))
        assert checked_gemm(KERNEL, a, w, out_dtype=torch.float32).isfinite().all()


@MACHINES
def test_batch_invariant_rows_keep_their_bits(machine):
    a, w = operands(machine, "fp8_row", "mxfp4", m=150)
    whole = checked_gemm(KERNEL, a, w, out_dtype=torch.float32, batch_invariant=True)
    for rows in (slice(77, 78), slice(5, 38)):
        part = guarded_operand(ng.QTensor.from_parts(a.data[rows], a.scale[rows], a.format))
        assert torch.equal(checked_gemm(KERNEL, part, w, out_dtype=torch.float32, batch_invariant=True), whole[rows])


@on("sm90")
@pytest.mark.parametrize("far", ["a", "w", "out"])
def test_rows_past_4_gib(machine, far):
    def spread(tensor):
        rows = torch.empty(3, (1 << 31) + 16, dtype=tensor.dtype, device="cuda")
        return rows[:, : tensor.shape[1]].copy_(tensor)

    parts = dict(zip("aw", operands(machine, "fp8_row", "mxfp4", 3, 3), strict=True))
    near = checked_gemm(KERNEL, *parts.values())
    out = torch.zeros_like(near)
    if far == "out":
        out = spread(out)
    else:
        parts[far] = ng.QTensor.from_parts(spread(parts[far].data), parts[far].scale, parts[far].format)
    with pin(KERNEL):
        assert torch.equal(ng.gemm(*parts.values(), out=out), near)
