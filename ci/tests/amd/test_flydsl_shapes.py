"""At real sizes, the first and last workgroups of the config that dispatch picks are clean and right."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import narrowgemm as ng
from narrowgemm.backend import journal
from narrowgemm.testing import expect_gemm
from narrowgemm_emulator import emulate
from narrowgemm_flydsl.records import BACKEND
from narrowgemm_flydsl.variants import HELPER_THREADS, REDUCTION_COLUMNS
from narrowgemm_formats import LAYOUTS

pytestmark = pytest.mark.emulated

KERNELS = {kernel.name: kernel for kernel in BACKEND.kernels}
DEEPSEEK = [
    ("flydsl.gfx1250.a8w8", 16 << doublings, n, k)
    for n, k in ((2112, 7168), (7168, 16384), (24576, 1536), (32768, 512))
    for doublings in range(12)
]
WAN_LAYERS = [
    *((m, n, k) for m in (32760, 75600) for n, k in ((5120, 5120), (13824, 5120), (5120, 13824))),
    *((27280, n, k) for n, k in ((3072, 3072), (14336, 3072), (3072, 14336))),
]
WAN = [(name, *layer) for name in KERNELS for layer in WAN_LAYERS]
NOISE = np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8)  # a prime, so that no two tiles are alike


def sampled(cases, count):
    chosen = random.Random(0).sample(cases, count)
    cases = [pytest.param(*case, marks=[pytest.mark.exhaustive] * (case not in chosen)) for case in cases]
    return pytest.mark.parametrize(("name", "m", "n", "k"), cases)


def repeated(pattern, shape):
    return torch.from_numpy(np.resize(pattern, shape))


def large_operand(format, layout, rows, k):
    """Made in its layout, since quantizing gigabytes would take minutes."""
    data_shape, scale_shape = LAYOUTS[layout].stored_shapes(format, (rows, k))
    data = repeated(NOISE & 0xBF if format.per_byte == 1 else NOISE, data_shape)  # bit 6 clear: no NaN
    scale = repeated(NOISE % 4 + 122, scale_shape) if scale_shape else 0.1 + torch.rand(rows, 1)
    return ng.QTensor.from_parts(data, scale, format, layout=layout, shape=(rows, k))


def some_rows(q, rows):
    """`rows` starts a tile of every layout and ends one, or ends the tensor."""
    shape = (rows.stop - rows.start, q.shape[1])
    data_shape, scale_shape = LAYOUTS[q.layout].stored_shapes(q.format, shape)
    data, scale = q.data[rows.start :][: data_shape[0]], q.scale[rows.start :][: (scale_shape or shape)[0]]
    return ng.QTensor.from_parts(data, scale, q.format, layout=q.layout, shape=shape)


def check_first_and_last_tiles(name, m, n, k, out_dtype=torch.bfloat16, **options):
    pair = KERNELS[name].pair
    a, w = large_operand(pair.a, pair.a_layout, m, k), large_operand(pair.w, pair.w_layout, n, k)
    out = torch.from_numpy(np.zeros((m, n * out_dtype.itemsize), np.uint8)).view(out_dtype)  # no page is touched
    with ng.use(target=pair.target):
        config = ng.explain(a, w, out=out, **options).config
    tiles = [
        (slice(0, min(m, config.m)), slice(0, config.n)),
        (slice((m - 1) // config.m * config.m, m), slice((n - 1) // config.n * config.n, n)),
    ]

    def workgroups(kernel, grid):
        if "reduction" not in kernel:
            return [(x, split, 0) for x in (0, -1) for split in range(grid[1])]
        run = HELPER_THREADS * REDUCTION_COLUMNS
        runs = [(range(m)[rows], {columns.start // run, (columns.stop - 1) // run}, [0]) for rows, columns in tiles]
        return sorted({workgroup for axes in runs for workgroup in itertools.product(*axes)})

    with emulate(pair.target, workgroups=workgroups), journal() as ran:
        ng.gemm(a, w, out=out, **options)
    assert [(choice.kernel.name, choice.config) for choice in ran] == [(name, config)]
    for rows, columns in tiles:
        epilogue = options | {"bias": options["bias"][columns]} if options else {}
        operands = some_rows(a, rows), some_rows(w, columns)
        expected = expect_gemm(*operands, accumulator="float32", out_dtype=out_dtype, **epilogue)
        expected.check(out[rows, columns].float().numpy())
    return out


@sampled(DEEPSEEK, 4)
def test_deepseek_layers(name, m, n, k):
    check_first_and_last_tiles(name, m, n, k)


@sampled(WAN, 2)
def test_wan_layers(name, m, n, k):
    activation = "gelu_tanh" if n > k else None
    check_first_and_last_tiles(name, m, n, k, bias=torch.randn(n).bfloat16(), activation=activation)


@pytest.mark.parametrize("name", ["flydsl.gfx950.a8w4", "flydsl.gfx1250.a8w8"])
def test_an_output_past_4_gib(name):
    out = check_first_and_last_tiles(name, 2 * 75600, 14336, 512)
    assert math.prod(out.shape) * out.element_size() > 2**32


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "m", "n", "k"),
    [
        ("flydsl.gfx950.a8w4", 2**19 + 300, 256, 8192),
        ("flydsl.gfx950.a8w4", 256, 2**19 + 320, 16384),
        ("flydsl.gfx1250.a8w8", 2**19 + 300, 256, 8192),
        ("flydsl.gfx1250.a8w8", 256, 2**19 + 320, 8192),
    ],
)
def test_an_operand_past_4_gib(name, m, n, k):
    check_first_and_last_tiles(name, m, n, k)
