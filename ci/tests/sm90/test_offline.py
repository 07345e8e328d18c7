"""What can be shown of the Hopper kernels with no GPU: who is chosen, and what the compiler makes."""

import re
import subprocess
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowgemm as ng
from harness import gemm_problem, quantize_problem, random_operand
from harness.cuda_driver import driver_calls
from harness.hopper import A4W4, A8W4, MAIN_PAIRS, OTHER_PAIRS
from narrowgemm._dispatch.registry import find_layout
from narrowgemm.backend import View, kernels
from narrowgemm_formats import FORMATS
from narrowgemm_gluon.sm90.configs import Decode, DecodeTile, Prefill
from narrowgemm_gluon.sm90.heuristics import splittings
from narrowgemm_gluon.sm90.ptx.division import reciprocal
from narrowgemm_gluon.sm90.records import BACKEND
from narrowgemm_gluon.sm90.tiles import decode_tiles, prefill_tiles

pytestmark = pytest.mark.hopper


@pytest.fixture(autouse=True)
def targeting_sm90():
    with ng.use(target="sm90"):
        yield


@pytest.mark.parametrize("pair", [*MAIN_PAIRS, *OTHER_PAIRS, A4W4], ids=str)
def test_prepare_leads_to_the_tuned_kernel_at_every_m(pair):
    w = ng.prepare(random_operand(pair.w, (200, 256)), activations=pair.a)
    assert ng.prepare(w, activations=pair.a) is w
    for m in (1, 65, 5000):
        explanation = ng.explain(random_operand(pair.a, (m, 256)), w)
        assert (explanation.kernel, explanation.converts) == (pair.kernel.name, {})
        assert explanation.accumulator != "hopper_fp8_fast"


@pytest.mark.parametrize(
    ("a", "w", "name"),
    [
        ("int8_row", "int4_group128", "a16_int4"),
        ("fp8_row", "int4:float32:1x128:zero_point", "a16_int4"),
        ("fp8_row", "int4:float32:1x32:zero_point", "a16_int4_grouped"),
        ("fp8_row", "nvfp4", "bf16_nvfp4"),
        ("fp8_tensor", "fp8_row", "fp8_fp8"),
        ("e4m3fn:e8m0:1x128", "fp8_block128", "fp8_fp8"),
        (torch.bfloat16, "int8:float32:1x128", "a16_w8"),
    ],
    ids=str,
)
def test_mixed_pairs_from_checkpoints_have_a_tuned_kernel(a, w, name):
    weight = ng.prepare(random_operand(w, (32, 128)), activations=a)
    assert ng.explain(random_operand(a, (3, 128)), weight).kernel == f"gluon.sm90.{name}"


@pytest.mark.parametrize(
    ("a", "w", "folds"),
    [
        (torch.bfloat16, "int4:float32:1x32", True),
        (torch.float16, "int4:float32:1x32", False),
        (torch.bfloat16, "int4:float32:1x32:zero_point", True),
        (torch.float16, "int4:float16:1x128:zero_point", True),
        (torch.bfloat16, "int4_group128", False),
        (torch.bfloat16, "nvfp4", False),
    ],
    ids=str,
)
def test_only_fast_accum_lets_a_scale_round_the_weight(a, w, folds):
    x, weight = random_operand(a, (300, 128)), ng.prepare(random_operand(w, (32, 128)), activations=a)
    assert ng.explain(x, weight).accumulator == "hopper_float32"
    assert ng.explain(x, weight, fast_accum=True).accumulator == ("hopper_folded" if folds else "hopper_float32")


def test_mxfp4_activations_are_upcast_to_bf16_under_a_gate():
    gate = ng.Gate("silu")
    w = ng.prepare(random_operand("mxfp4", (32, 128)), activations="mxfp4", gate=gate)
    assert ng.explain(random_operand("mxfp4", (3, 128)), w, gate=gate).kernel == "gluon.sm90.bf16_mxfp4"


def test_mxfp4_activations_are_narrowed_for_an_fp8_wgmma(tmp_path):
    problem = A4W4.problem(8, 4096, 4096, bias=torch.bfloat16)
    launches = A4W4.kernel.plan(problem, A4W4.kernel.configs(problem)[0]).launches
    narrowing, gemm, recomputing = (machine_code(launch, tmp_path) for launch in launches)
    assert "LDG.E.64" in narrowing
    assert "STG.E.128" in narrowing
    assert "F32.E4M3.E5M2" in gemm
    assert "F32.BF16" in recomputing


def test_a_weight_is_converted_only_if_a_kernel_needs_it():
    a, w = random_operand("fp8_row", (5, 256)), random_operand("mxfp4", (200, 256))
    unprepared = ng.explain(a, w)
    assert (unprepared.kernel, unprepared.converts) == ("triton.gemm", {})
    assert "see prepare" in unprepared.declined[A8W4.kernel.name]
    with ng.use(backend="gluon"):
        assert ng.explain(a, w).converts == {"w": "sm90_mxfp4_fp8"}
    prepared = ng.prepare(w, activations="fp8_row")
    assert ng.explain(torch.ones(5, 256), prepared).converts == {"w": "plain"}
    with pytest.raises(ValueError, match="the target is sm90, but the tensors are on cpu"):
        ng.gemm(a, prepared)


@pytest.mark.parametrize("pair", MAIN_PAIRS, ids=str)
def test_decode_scratch_is_a_few_megabytes(pair):
    for m, n, k in (
        (m, *shape) for m in (1, 16, 64) for shape in ((7168, 16384), (2112, 7168), (576, 7168), (64, 65536))
    ):
        problem = pair.problem(m, n, k)
        scratch = pair.kernel.plan(problem, pair.kernel.configs(problem)[0]).scratch
        assert sum(scratch.values()) < 5e6 + 2 * m * k * (pair.a == "mxfp8")


@pytest.mark.parametrize("kernel", BACKEND.kernels, ids=lambda kernel: kernel.name)
def test_every_tile_of_every_mode_is_ranked(kernel):
    formats = [*FORMATS, "int4:e4m3fn:1x128", "int8:float32:1x128", "int4:float32:1x32"]
    pairs = product((*formats, torch.bfloat16, torch.float16), formats)
    layout, options = find_layout(kernel.weight_layouts[0]), {"fast_accum": True, "w_layout": kernel.weight_layouts[0]}
    held = [(a, w) for a, w in pairs if not layout.rejects(ng.Format.of(w), (2048, 4096))]
    problems = [gemm_problem("sm90", a, w, 256, 2048, 4096, **options) for a, w in held]
    taken = [problem for problem in problems if not kernel.declines(problem)]
    assert taken
    for problem in taken:
        mode, ranked = kernel.traits(problem), {config.tile for config in kernel.configs(problem)}
        assert ranked == {*decode_tiles(mode), *prefill_tiles(mode)}


def machine_code(launch, tmp_path):
    compiled, cubin = launch.compile("sm90"), tmp_path / "kernel.cubin"
    assert compiled.metadata.shared <= 227 * 1024
    cubin.write_bytes(compiled.asm["cubin"])
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)


def tile_cases():
    """CI compiles the last tile of each pipeline for each main pair, and of decode for every third other pair.

    Newer Tritons take five times as long over a prefill tile, so they compile every third main pair's.
    """
    prefilled = MAIN_PAIRS[:: 1 if triton.__version__.startswith("3.6.") else 3]
    int8 = next(pair for pair in OTHER_PAIRS if pair.w == "int8_row" and pair.reader == "a16_w8")
    unscaled_bytes = prefill_tiles(int8.traits)[0], int8  # no main pair upcasts in a loop that loads no scales
    for pair in MAIN_PAIRS + OTHER_PAIRS:
        for tiles in (decode_tiles(pair.traits), prefill_tiles(pair.traits)):
            for index, tile in enumerate(tiles):
                pairs = MAIN_PAIRS + OTHER_PAIRS[::3] if isinstance(tile, DecodeTile) else prefilled
                sampled = (tile is tiles[-1] and pair in pairs) or (tile, pair) == unscaled_bytes
                marks = () if sampled else pytest.mark.exhaustive
                yield pytest.param(pair, tile, id=f"{pair}-{type(tile).__name__}{index}", marks=marks)


@pytest.mark.parametrize(("pair", "tile"), list(tile_cases()))
def test_a_tile_compiles_to_wgmmas_that_are_not_serialized(pair, tile, tmp_path):
    config = Decode(tile, 2) if isinstance(tile, DecodeTile) else Prefill(tile, 132, 132)
    plan = pair.kernel.plan(pair.problem(1000, 4096, 4096, bias=torch.bfloat16, activation="silu"), config)
    codes = {launch: machine_code(launch, tmp_path) for launch in plan.launches}
    ((gemm, code),) = [(launch, code) for launch, code in codes.items() if launch.function.__name__.endswith("_gemm")]
    assert 0 < code.count("WARPGROUP.DEPBAR") < len(re.findall(r"\b[HIQ]GMMA", code))
    ptx = gemm.compile("sm90").asm["ptx"]
    if isinstance(config, Decode):
        _, exchanging = ptx.split("fence.release.sync_restrict")
        assert not re.search(r"st\.shared|stmatrix", exchanging), "it writes over a part that other blocks read"
    else:
        marked = r"st\.shared\S+\s+\[%r\d+\+(\d+)\], \{1515870810.*?global_smem;.*?add\.s32\s+%r\d+, %r\d+, (\d+);"
        by_gluon, by_address = re.search(marked, ptx, re.DOTALL).groups()
        assert by_gluon == by_address, "the pipeline is not first in shared memory"


@pytest.mark.parametrize("m", [1, 1000])
def test_a_kernels_key_on_disk_is_the_same_in_every_process(m):
    """Triton orders the constants that a kernel reaches by name, and those of one name by their modules' addresses."""
    problem = A8W4.problem(m, 4096, 4096)
    (launch,) = A8W4.kernel.plan(problem, A8W4.kernel.configs(problem)[0]).launches
    hash(launch.code_key)
    reached = launch.function.used_global_vals.items()
    constants = {
        (name, repr(value)) for (name, _), (value, _) in reached if isinstance(value, triton.language.constexpr)
    }
    assert constants
    assert [name for name, count in Counter(name for name, _ in constants).items() if count > 1] == []


def test_a_prefill_launch_encodes_its_own_boxes():
    pair = MAIN_PAIRS[1]
    tile = next(tile for tile in prefill_tiles(pair.traits) if tile.columns == 80)
    (launch,) = pair.kernel.plan(pair.problem(1000, 4112, 4096), Prefill(tile, 132)).launches
    boxes = [list(tensor_map.box) for tensor_map in driver_calls(launch).maps]
    assert boxes[:4] == [[80, 128], [1000 % 80, 128], [128, 128], [4112 % 128, 128]]


def test_a_multicast_launch_pairs_its_blocks_and_halves_their_box():
    pair = MAIN_PAIRS[1]
    tile = next(tile for tile in prefill_tiles(pair.traits) if tile.columns == 80)
    (launch,) = pair.kernel.plan(pair.problem(990, 4096, 4096), Prefill(tile, 132, multicast=True)).launches
    calls = driver_calls(launch)
    assert [(launched.grid, launched.cluster) for launched in calls.launches] == [((132, 1, 1), 2)]
    assert [list(tensor_map.box) for tensor_map in calls.maps[:2]] == [[40, 128], [990 % 80, 128]]
    ptx = launch.compile("sm90").asm["ptx"]
    assert re.search(r"prefill_gemm_param_0;.*multicast::cluster", ptx)
    # Four roles start from a table of branches, whose last entry ends the kernel. Roles that are alike may share code.
    *labels, _ = re.findall(r"\$\w+", re.search(r"\.branchtargets(.*?);", ptx, re.DOTALL)[1])
    starts = [ptx.split(f"\n{label}:")[1].split("\n$L__BB")[0] for label in labels]
    assert [start.count("barrier.cluster.wait") for start in starts] == [1] * 4, "each role must meet the cluster"
    assert ptx.count("barrier.cluster.wait") == 1 + len(set(labels)), "so must the first consumer"


@pytest.mark.parametrize(("n", "blocks", "split"), [(4224, 132, 0), (4096, 131, 0), (4096, 132, 133)])
def test_multicast_that_would_leave_a_block_alone_is_refused(n, blocks, split):
    config = Prefill(prefill_tiles(A8W4.traits)[1], blocks, split, multicast=True)
    with pytest.raises(ValueError, match="even numbers"):
        A8W4.kernel.plan(A8W4.problem(1000, n, 4096), config)


@pytest.mark.parametrize("pair", [A8W4, MAIN_PAIRS[1]], ids=str)
@pytest.mark.parametrize("m", [1, 1000])
def test_the_parameters_that_are_prefetched_are_the_tensor_maps(pair, m):
    problem = pair.problem(m, 4096, 4096)
    (launch,) = pair.kernel.plan(problem, pair.kernel.configs(problem)[0]).launches
    ptx = launch.compile("sm90").asm["ptx"]
    assert re.findall(r"map, (\w+_param_\d+);.*prefetch\.tensormap", ptx) == re.findall(r"(\w+_param_\d+)\[128\]", ptx)


@given(st.integers(1, 1 << 31) | st.integers(1, 300), st.integers(0, (1 << 31) - 1), st.sampled_from([-1, 0, 1]))
@settings(derandomize=True, max_examples=300)
def test_a_reciprocal_divides_exactly(divisor, about, offset):
    """The PTX's steps, next to a multiple of the divisor and at the largest dividend."""
    word = reciprocal(divisor)
    assert word >> 63 == word & 1 == 1
    for dividend in (min(max(about // divisor * divisor + offset, 0), (1 << 31) - 1), (1 << 31) - 1):
        assert 2 * dividend * (word >> 32) >> 32 >> ((word & 0xFFFFFFFF) >> 1) == dividend // divisor


@pytest.mark.parametrize(("clustered", "grid", "blocks"), [(True, (30, 1, 1), 3), (False, (10, 3, 1), 1)])
def test_a_decode_launch_asks_for_its_own_clusters(clustered, grid, blocks):
    pair = MAIN_PAIRS[1]
    plan = pair.kernel.plan(pair.problem(8, 640, 4096), Decode(decode_tiles(pair.traits)[0], 3, clustered=clustered))
    assert bool(plan.scratch) != clustered
    (launched,) = driver_calls(*plan.launches).launches
    assert (launched.grid, launched.threads, launched.cluster) == (grid, 128, blocks)
    assert launched.shared_bytes == plan.launches[0].compile("sm90").metadata.shared


@pytest.mark.parametrize(
    ("tiles", "expected"),
    [
        (9, [(1, False), (8, True), (14, False), (16, False)]),
        (33, [(1, False), (3, True), (4, False), (6, True), (8, False), (8, True), (12, False)]),
        (64, [(1, False), (2, True), (3, True), (4, False), (5, True), (6, False)]),
        (200, [(1, False)]),
    ],
)
def test_splits_use_the_workspace_only_where_no_cluster_of_as_many_fits(tiles, expected):
    ways = splittings(decode_tiles(A8W4.traits)[0], A8W4.problem(1, 64 * tiles, 16384))
    assert [(way.splits, way.clustered) for way in ways] == expected


@pytest.mark.parametrize(
    ("name", "problem", "instruction"),
    [
        ("triton.quantize_groups", quantize_problem("sm90", "mxfp4", 4096, 7168), "LDG.E.128"),
        ("triton.quantize_rows", quantize_problem("sm90", "fp8_row", 4096, 7168), "LDG.E.128"),
        ("triton.quantize", quantize_problem("sm90", "fp8_block128", 4096, 7168), "LDG.E.128"),
        ("triton.gemm", gemm_problem("sm90", "fp8_row", "mxfp4", 1000, 4096, 4096), "HGMMA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_portable_kernels_compile(name, problem, instruction, tmp_path):
    kernel = next(kernel for kernel in kernels() if kernel.name == name)
    codes = [machine_code(launch, tmp_path) for launch in kernel.plan(problem, kernel.configs(problem)[0]).launches]
    assert instruction in codes[-1]


def test_threads_share_out_an_interleaved_gate_after_a_strided_residual():
    """If each held the whole tile, it would convert thousands of elements, and compiling would take many minutes."""
    gate, residual = ng.Gate("silu", interleaved=True), View(torch.float16, (1, 4096, 206), (0, 416, 2))
    problem = quantize_problem("sm90", "int8_row", 4096, 103, dtype=torch.float16, gate=gate, residual=residual)
    problem = replace(problem, x=View(torch.float16, (1, 4096, 206), (0, 208, 1)))
    kernel = next(kernel for kernel in kernels() if kernel.name == "triton.quantize_rows")
    tile = kernel.configs(problem)[0]
    (launch,) = kernel.plan(problem, tile).launches
    each_thread = tile.rows * tile.runs * tile.run // (32 * tile.warps)
    assert launch.compile("sm90").asm["ptx"].count("cvt.f32.f16") <= 16 * each_thread
