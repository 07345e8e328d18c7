"""Exactness, special values, range, strides, batches and invariance. Each kernel's own suite has its tiles' edges."""

from dataclasses import replace

import pytest
import torch

import narrowgemm as ng
from fuzz.configs import Edges, tile_of
from harness import exact_operand, random_operand
from harness.usages import FLOATS, kind_of
from narrowgemm._bench.checks import values_of
from narrowgemm.backend import pin
from tests.conformance.subjects import K, N, each_kernel


def product(a, w):
    return values_of(a, torch.float64) @ values_of(w, torch.float64).mT


def encoded(values, kind):
    with ng.use(backend="reference"):
        return values.to(kind_of(kind)) if kind in FLOATS else ng.quantize(values, kind)


def rows_of(a, rows):
    if isinstance(a, torch.Tensor):
        return a[rows]
    return replace(a, data=a.data[rows], scale=a.scale[rows] if a.format.block[0] == 1 else a.scale)


def has_own_rows(usage):
    return usage.a in FLOATS or ng.Format.of(usage.a).block[0] in (1, None)


def has_float32s_range(usage):
    types = [kind if kind in FLOATS else ng.Format.of(kind).scale for kind in (usage.a, usage.w)]
    return set(types) <= {"bfloat16", "float32", "e8m0"}


@each_kernel()
def test_it_is_within_its_bound_and_exact_on_small_integers(machine, subject):
    subject.run(*subject.plain(), torch.randn(N))
    a, w = subject.plain(exact_operand)
    assert torch.equal(subject.run(a, w).double(), product(a, w))


@each_kernel(exhaustive=True)
@pytest.mark.older_amd
def test_every_config_is_exact_past_its_pipelines_depth(machine, subject):
    def best_by_tile(m, k):
        configs = subject.kernel.configs(subject.usage.problem(machine.target, m, N, k))
        return {tile_of(config): config for config in reversed(configs)}

    for tile in best_by_tile(subject.m, 8 * K):
        edges = Edges.of(tile)
        m, k = edges.m + 1, (edges.depth + 1) * edges.k * 2
        config = best_by_tile(m, k)[tile]  # its split of the work holds only for its own problem
        a, w = subject._replace(m=m).plain(exact_operand, k=k)
        assert torch.equal(subject.run(a, w, config=config).double(), product(a, w)), config


@each_kernel(where=has_own_rows)
def test_a_nan_keeps_to_its_row(machine, subject):
    a, w = subject.plain()
    if isinstance(a, torch.Tensor):
        a[3, -1] = torch.nan
    elif a.format.per_tensor:
        a.data.view(torch.uint8)[3, -1] = 0x7F if "int" not in a.format.element else pytest.skip("it has no NaN")
    else:
        a.scale[3, -1] = 255 if a.format.scale == "e8m0" else torch.nan
    assert torch.equal(subject.run(a, w).isnan(), (torch.arange(subject.m) == 3)[:, None].expand(-1, N))


def largest_weight(machine, usage):
    """On Hopper the sum under a weight's float group scales, without the activations' row scales, must fit too."""
    a, w = (None if kind in FLOATS else ng.Format.of(kind) for kind in (usage.a, usage.w))
    apart = a and a.block[1] is None and w.block[1] is not None and w.scale != "e8m0"
    return 2.0**108 if machine.target == "sm90" and apart else 2.0**110


@each_kernel(where=has_float32s_range)
def test_only_the_true_product_need_be_in_range(machine, subject):
    for sizes in ((2.0**110, 2.0**-100), (2.0**-100, largest_weight(machine, subject.usage)), (2.0**-60, 2.0**-60)):
        x, weight = (size * (1 + torch.rand(rows, K)) for size, rows in zip(sizes, (subject.m, N), strict=True))
        assert subject.run(encoded(x, subject.usage.a), encoded(weight, subject.usage.w)).isfinite().all()


@each_kernel(exhaustive=True)
def test_one_hot_rows_give_the_weight(machine, subject):
    a, w = encoded(torch.eye(K)[torch.randperm(K)[: subject.m]], subject.usage.a), subject.plain()[1]
    torch.testing.assert_close(subject.run(a, w).double(), product(a, w), rtol=4 * 2**-23, atol=0)


@each_kernel(needs=["bias", "activation"], exhaustive=True)
@pytest.mark.parametrize(
    ("activation", "out_dtype", "bias_dtype"),
    [
        ("relu", torch.bfloat16, torch.float32),
        ("silu", torch.half, torch.half),
        ("gelu_tanh", torch.float, torch.bfloat16),
    ],
    ids=["relu", "silu", "gelu_tanh"],
)
def test_an_epilogue_keeps_a_nan_in_the_bias_to_its_column(machine, subject, activation, out_dtype, bias_dtype):
    a, w = encoded(torch.randn(subject.m, K) / 32, subject.usage.a), subject.plain()[1]
    bias = torch.randn(N).to(bias_dtype).index_fill(0, torch.tensor(7), torch.nan)
    y = subject.run(a, w, bias, activation=activation, out_dtype=out_dtype)
    assert torch.equal(y.isnan(), (torch.arange(N) == 7).expand(subject.m, -1))


@each_kernel(exhaustive=True)
@pytest.mark.parametrize("arrangement", ["padded", "shifted", "transposed", "stepped"])
def test_it_takes_other_strides_or_declines_them(machine, subject, arrangement):
    a, w = subject.plain()
    operands = subject.placed(a, subject.usage.a_layout, arrangement), subject.placed(w, subject.usage.w_layout)
    try:
        with pin(subject.kernel.name):
            ng.explain(*operands)
    except ValueError:
        assert arrangement != "padded", "aligned rows are what engines pass"
        arrangement, out = "dense", arrangement
    else:
        out = arrangement
    subject.run(a, w, arrangement=arrangement, out_arrangement=out)


@each_kernel(needs=["bias"], exhaustive=True)
def test_batches_have_a_bias_each_and_may_share_the_activations(machine, subject):
    for a_batch in ((3,), ()):
        subject.run(*subject.plain(a_batch=a_batch, w_batch=(3,)), torch.randn(3, N))


@each_kernel(where=lambda usage: usage.a == usage.w == "int8_row", exhaustive=True)
def test_the_raw_int8_product_reads_minus_128(machine, subject):
    """A kernel that sums in floats declines it."""
    (a, w), problem = subject.plain(), subject.usage.problem(machine.target)
    a.data[0], w.data[0] = -128, -128
    if subject.kernel.accumulator(problem, subject.kernel.configs(problem)[0]) == "int32":
        assert subject.run(a, w, out_dtype=torch.int32)[0, 0] == 128 * 128 * K
    else:
        with pytest.raises(ValueError, match="no installed kernel serves"):
            subject.run(a, w, out_dtype=torch.int32)


@each_kernel(needs=["batch_invariant"], where=has_own_rows, exhaustive=True)
def test_batch_invariant_rows_keep_their_bits(machine, subject):
    a, w = random_operand(kind_of(subject.usage.a), (subject.m, 4 * K)), subject.plain(k=4 * K)[1]
    whole = subject.run(a, w, batch_invariant=True)
    for rows in (slice(17, 18), slice(2, 19)):
        assert torch.equal(subject.run(rows_of(a, rows), w, batch_invariant=True), whole[rows])
