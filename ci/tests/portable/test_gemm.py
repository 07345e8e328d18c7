"""The general GEMM is right for every pair of formats, on every target."""

import itertools
import re

import pytest
import torch
import triton
import triton.language as tl

import narrowgemm as ng
from harness import MACHINES, checked_gemm, exact_operand, gemm_problem, guarded_operand, on, random_operand
from narrowgemm.backend import journal, kernels, pin
from narrowgemm_formats import FORMATS
from narrowgemm_triton.launcher import Launch, Pointer

KERNEL = "triton.gemm"
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
NAMES = list(FORMATS)
EACH_FORMAT_ON_EACH_SIDE = [
    *zip(NAMES, NAMES[5:] + NAMES[:5], strict=True),
    *[("fp8_row", "mxfp4"), ("int8_row", "int8_tensor"), ("fp8_group128", "fp8_block128"), ("mxfp4", "mxfp4")],
    *[(torch.bfloat16, "mxfp4"), (torch.float16, "mxfp4"), (torch.float32, "int4_group128")],
    *[
        (torch.float16, "nvfp4"),
        ("int8_row", "int8:float32:1xall:zero_point"),
        (torch.bfloat16, "int4:float16:1x32:zero_point"),
    ],
    *[("int4:e4m3fn:1x128", "e5m2:bfloat16:3x48"), ("int8:float16:1x32", "int8_row"), (torch.half, "e4m3fn:e8m0:8x16")],
]
M, N, K = 35, 131, 294


def operands(machine, a, w, m=M, n=N, k=K, make=random_operand):
    return guarded_operand(make(a, (m, k), machine.device)), guarded_operand(make(w, (n, k), machine.device))


def pair_cases():
    """In CI a GPU takes the whole sample, and the two emulators take turns at it."""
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


@on("gfx1250")
def test_a_pair_on_which_llvms_coexec_scheduler_aborts(machine):
    checked_gemm(KERNEL, *operands(machine, "mxfp4", "int8_row"), out_dtype=torch.float32)


@triton.jit
def add_rows(tensors, rows):
    total = tl.zeros((256,), tl.float32)
    for row in tl.range(rows):
        for i in tl.static_range(len(tensors)):
            total += tl.load(tensors[i] + row % 8 * 256 + tl.arange(0, 256))
    tl.store(tensors[0] + tl.arange(0, 256), total)


@on("gfx950")
def test_a_kernel_that_spills_scalar_registers_has_no_buffer_descriptors(machine):
    def assembly(tensors):
        pointers = tuple(Pointer(str(i), torch.float32) for i in range(tensors))
        return Launch(add_rows, (1,), (pointers, 3)).compile(machine.target).asm["amdgcn"]

    assert "buffer_load" in assembly(2)
    assert "buffer_load" not in assembly(60)


@on("gfx950", "gfx1250")
def test_fp8_and_fp4_take_the_scaled_instruction_that_every_stepping_has(machine):
    a, w = operands(machine, "mxfp4", "mxfp4")
    with journal() as ran:
        checked_gemm(KERNEL, a, w, out_dtype=torch.float32)
    assembly = ran[0].plan.launches[0].compile(machine.target).asm["amdgcn"]
    (instruction,) = set(re.findall(r"v_(?:mfma|wmma)\w+", assembly))
    assert re.fullmatch(r"v_(mfma|wmma)_scale_f32_\w+_f8f6f4", instruction)


@MACHINES
def test_offsets_that_make_no_sense_stay_in_bounds_over_many_experts(machine):
    a, w = (
        guarded_operand(random_operand(torch.half, (20, 32), machine.device)),
        random_operand("int8_row", (300, 8, 32)),
    )
    offsets = torch.zeros(300, dtype=torch.int64)
    offsets[[0, 3, 255, 256, 257, 298]] = torch.tensor([-5, 2, 7, 4, 9, 1 << 40])
    checked_gemm(KERNEL, a, guarded_operand(w.to(machine.device)), offsets=offsets.to(machine.device))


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


SHORT_GROUPS = [
    ("int8:float16:2x48", "int4:float32:1x32"),
    ("int4:float32:1x16", "fp8_row"),
    (torch.bfloat16, "int4:float16:1x16:zero_point"),
    (torch.float16, "e2m1:e8m0:1x16"),
    ("e4m3fn:float32:1x16", "nvfp4"),
    ("int4:float32:1x32", "int4:float32:1x32"),
    ("e4m3fn:float32:1x16", "int8_row"),
]


@pytest.mark.hopper
@pytest.mark.parametrize(("a", "w"), SHORT_GROUPS, ids=str)
def test_no_hopper_operand_is_laid_out_wider_than_its_k_tile(a, w):
    """Four lanes hold `kWidth` columns each. Before 3.9, Triton exceeds a short K tile, and the product is wrong."""
    problem, kernel = gemm_problem("sm90", a, w, M, N, K), next(each for each in kernels() if each.name == KERNEL)
    for config in kernel.configs(problem):
        code = kernel.plan(problem, config).launches[0].compile("sm90").asm["ttgir"]
        assert "tt.dot" in code or "warp_group_dot" in code
        for k, width in re.findall(r"tt\.dot .*?: tensor<\d+x(\d+)x.*?kWidth = (\d+)", code):
            assert 4 * int(width) <= int(k), config


@on("sm90")
@pytest.mark.parametrize(("a", "w"), SHORT_GROUPS, ids=str)
def test_few_tokens_in_short_groups(machine, a, w):
    checked_gemm(KERNEL, *operands(machine, a, w, m=5))
