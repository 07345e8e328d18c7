"""The portable quantizers' prologue stays within the reference's bound, in one launch, on every target."""

import itertools

import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, guarded, guarded_operand, on
from narrowgemm.backend import journal, pin
from narrowgemm.testing import check_quantized
from narrowgemm_formats import FORMATS

GROUPS, ROWS, GENERAL = "triton.quantize_groups", "triton.quantize_rows", "triton.quantize"
SWIGLU = ng.Gate("silu", alpha=1.702, beta=1, limit=7, interleaved=True)


def steps_named(name, x):
    """`quantize`'s keywords for `x`, which is [samples, rows, columns]."""

    def drawn(*shape, dtype=torch.float32):
        return guarded_operand(torch.randn(shape).to(x.device, dtype))

    samples, _, k = x.shape
    residual = guarded(x.shape, x.dtype, x.device, "padded").tensor.copy_(torch.randn(x.shape))
    return {
        "rms": {"norm": ng.Norm(drawn(k, dtype=x.dtype)), "residual": residual},
        "layer": {"norm": ng.Norm(drawn(samples, 1, k), kind="layer", bias=drawn(samples, 1, k, dtype=x.dtype))},
        "gate": {"gate": ng.Gate("gelu_tanh"), "residual": residual},
        "interleaved": {"gate": SWIGLU, "multiplier": drawn(k // 2), "hadamard": 2},
        "rotated": {"multiplier": drawn(k), "hadamard": 32},
        "all": {"norm": ng.Norm(kind="layer"), "residual": residual, "multiplier": drawn(k), "hadamard": 256},
    }[name]


def check_fused(machine, format, steps, *, k=320, dtype=torch.bfloat16, config=None, **options):
    """Returns the choice that ran. One row has a NaN where that spoils no other, and one is far from mean 0."""
    k = 512 if steps == "all" else k
    x = 3 * torch.randn(2, 5, k)
    x[0, 1] += 100
    if ng.Format.of(format).block[0] == 1 or "scale" in options:
        x[1, 2, 7 % k] = torch.nan
    x = guarded_operand(x.to(machine.device, dtype))
    options |= steps_named(steps, x) | (
        {"global_scale": torch.tensor([0.02]).to(x.device)} if format == "nvfp4" else {}
    )
    before = (
        {"residual": options["residual"].clone(), "new_residual": options["residual"]} if "residual" in options else {}
    )
    with pin(*config) if config else ng.use(backend="triton"), journal() as ran:
        q = ng.quantize(x, format, **options)
    check_quantized(q, x, **options | before)
    (choice,) = ran
    return choice


STEPS = ["rms", "layer", "gate", "interleaved", "rotated", "all"]
SAMPLE = [
    *[("fp8_row", "rms"), ("int8_row", "gate"), ("fp8_group128", "interleaved"), ("mxfp4", "rotated")],
    *[
        ("nvfp4", "layer"),
        ("fp8_block128", "layer"),
        ("fp8_tensor", "rms"),
        ("int8:float32:3x48:zero_point", "rotated"),
    ],
]


def cases():
    """In CI a GPU takes the whole sample, and the two emulators take turns at it."""
    pairs = dict.fromkeys([*SAMPLE, *itertools.product([*FORMATS, "int4:float16:1x32:zero_point"], STEPS)])
    for (turn, machine), (index, pair) in itertools.product(enumerate(MACHINES.args[1]), enumerate(pairs)):
        has_turn = machine.values[0].device == "cuda" or index % 2 == turn % 2
        marks = [*machine.marks, *[pytest.mark.exhaustive] * (not has_turn or pair not in SAMPLE)]
        yield pytest.param(*machine.values, *pair, id=f"{pair[0]}-{pair[1]}-{machine.id}", marks=marks)


@pytest.mark.parametrize(("machine", "format", "steps"), list(cases()), indirect=["machine"])
def test_every_step_in_every_format(machine, format, steps):
    choice, block = check_fused(machine, format, steps), ng.Format.of(format).block
    kernel, launches = {(None, None): (GENERAL, 2), (3, 48): (GENERAL, 3), (1, None): (ROWS, 1)}.get(block, (GROUPS, 1))
    assert (choice.kernel.name, len(choice.plan.launches)) == (kernel, launches)


@MACHINES
def test_an_interleaved_gate_follows_a_strided_residual(machine):
    x = guarded_operand(torch.randn(2, 5, 206).to(machine.device, torch.half))
    residual = guarded(x.shape, x.dtype, x.device, "stepped")
    before = residual.tensor.copy_(torch.randn(x.shape)).clone()
    with ng.use(backend="triton"):
        q = ng.quantize(x, "int8_row", gate=SWIGLU, residual=residual.tensor)
    check_quantized(q, x, gate=SWIGLU, residual=before, new_residual=residual.tensor)
    residual.check_and_poison()


@MACHINES
def test_a_static_scale_takes_one_launch(machine):
    choice = check_fused(machine, "fp8_tensor", "rms", dtype=torch.half, scale=torch.tensor([0.005]).to(machine.device))
    assert (choice.kernel.name, len(choice.plan.launches)) == (GENERAL, 1)


@pytest.mark.exhaustive
@MACHINES
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("steps", ["rms", "layer", "gate"])
@pytest.mark.parametrize(("format", "k"), [("fp8_row", 2), ("fp8_row", 2884), ("mxfp4", 7172), ("int8_row", 32772)])
def test_every_config_on_ragged_and_long_rows(machine, format, k, steps, dtype):
    choice = check_fused(machine, format, steps, k=k, dtype=dtype)
    for config in choice.kernel.configs(choice.problem)[1:]:
        check_fused(machine, format, steps, k=k, dtype=dtype, config=(choice.kernel.name, config))


@on("sm90")
@pytest.mark.parametrize("k", [320, 1056, 2048])
def test_a_wide_tile_rotates_many_rows(machine, k):
    choice = check_fused(machine, "mxfp4", "rotated", k=k)
    (wide,) = [config for config in choice.kernel.configs(choice.problem) if config.wide]
    check_fused(machine, "mxfp4", "rotated", k=k, config=(choice.kernel.name, wide))
