"""`run_assembly`: its arguments, the choice of workgroups, its limits and its counts."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from narrowgemm_emulator import Limits, run_assembly

MARK = "v_mov_b32 v2, 1\nv_mov_b32 v3, s12\nglobal_store_b8 v3, v2, s[10:11]"


def test_values_are_packed_at_their_natural_alignment():
    text = """s_load_dwordx8 s[8:15], s[0:1], 0
        s_waitcnt lgkmcnt(0)
        s_and_b32 s8, s8, 255
        v_mov_b32 v1, s12
        v_add_u32 v1, s8, v1
        global_store_dword v0, v1, s[10:11]
        s_endpgm"""
    out = np.zeros(1, np.int32)
    launch = run_assembly("gfx950", text, {"a": np.uint8(7), "out": out, "b": np.int32(100)}, block=1)
    assert out == 107
    assert (launch.name, launch.assembly, launch.grid, launch.block) == ("assembly", text, (1, 1, 1), (1, 1, 1))


@pytest.mark.parametrize(
    ("workgroups", "marked"),
    [([0, -1], [0, 9]), ([(3,), (-2, 0, 0), 3], [3, 8]), (lambda name, grid: [grid[0] // 2], [5]), ([], [])],
)
def test_only_the_chosen_workgroups_run(execute, workgroups, marked):
    y = np.zeros(10, np.uint8)
    launch = execute(MARK, y=y, grid=10, workgroups=workgroups)
    assert np.flatnonzero(y).tolist() == marked
    assert (launch.grid, launch.counts.workgroups) == ((10, 1, 1), len(marked))


def test_an_empty_grid_runs_nothing(execute):
    assert execute(MARK, grid=(4, 0), workgroups=[-1]).counts.waves == 0


def test_a_launch_past_the_limit_is_refused_unless_workgroups_are_chosen(execute):
    y = np.zeros(5, np.uint8)
    with pytest.raises(ValueError, match="past the limit of 262144"):
        execute(MARK, y=y, grid=1 << 30)
    with pytest.raises(ValueError, match="5 waves, past the limit of 4"):
        execute(MARK, y=y, grid=5, block=1, limits=Limits(waves=4))
    assert not y.any()
    execute(MARK, y=y, grid=1 << 30, workgroups=[2])
    assert y.tolist() == [0, 0, 1, 0, 0]


def test_the_far_end_of_a_tensor_past_4_gib(execute):
    y = np.zeros(5 << 30, np.uint8)
    execute(f"s_add_u32 s11, s11, 1\n{MARK}", y=y, grid=1000, workgroups=[-1])
    assert np.flatnonzero(y[1 << 32 :][:4096]).tolist() == [999]


def test_memory_does_not_grow_with_the_grid(execute):
    def peak(groups):
        tracemalloc.start()
        execute(f"v_mov_b32 v200, 0\n{MARK}", y=np.zeros(groups, np.uint8), grid=groups)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(8192) < 1.1 * peak(1024)


def test_counts(execute, target):
    body = """global_load_b32 v2, v1, s[8:9]
        s_wait_loadcnt 0
        ds_store_b32 v1, v2
        ds_load_u8 v2, v1
        s_wait_dscnt 0
        v_lshl_add_u32 v1, s12, 7, v0
        global_store_b8 v1, v2, s[10:11]"""
    counts = execute(body, y=np.zeros(384, np.uint8), grid=3).counts
    waves = 6 if target == "gfx950" else 12
    each = {"matrix": 0, "barrier": 0, "wait": 3, "branch": 1, "lds": 2, "memory": 3, "vector": 3, "scalar": 1}
    assert counts.instructions == {name: count * waves for name, count in each.items()}
    assert (counts.workgroups, counts.waves, counts.opcodes["v_lshl_add_u32"]) == (3, waves, waves)
    assert (counts.bytes_read, counts.bytes_written) == (3 * 512, 384)
    assert (counts.lds_bytes, counts.lds_bytes_read, counts.lds_bytes_written) == (1024, 384, 3 * 512)
    assert counts.bank_conflicts == ({} if target == "gfx950" else None)


@pytest.mark.parametrize(
    ("read", "address", "extra"),
    [
        ("b32 v4", "v_mul_u32_u24 v1, 4, v0", 0),
        ("b32 v4", "v_mov_b32 v1, 0", 0),
        ("b32 v4", "v_mul_u32_u24 v1, 8, v0", 1),
        ("b32 v4", "v_mul_u32_u24 v1, 256, v0", 63),
        ("b64 v[4:5]", "v_mul_u32_u24 v1, 8, v0", 0),
        ("b64 v[4:5]", "v_mul_u32_u24 v1, 256, v0", 2 * 31),
        ("b128 v[4:7]", "v_mul_u32_u24 v1, 16, v0", 0),
        ("b128 v[4:7]", "v_mul_u32_u24 v1, 128, v0", 4 * 7),
        ("b128 v[4:7]", "v_and_b32 v1, 4, v0\nv_lshlrev_b32 v1, 6, v1", 4),
        ("b128 v[4:7]", "v_and_b32 v1, 32, v0\nv_lshlrev_b32 v1, 3, v1", 0),
        ("b128 v[4:7]", "v_and_b32 v1, 16, v0\nv_lshlrev_b32 v1, 4, v1", 4),
    ],
)
def test_bank_conflicts_are_counted_by_line(read, address, extra):
    text = f"{address}\nds_read_{read}, v1\ns_endpgm"
    launch = run_assembly("gfx950", text, {}, lds_bytes=1 << 14)
    assert launch.counts.bank_conflicts == {text.count("\n"): extra}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": 3}, TypeError, "x is a Python int"),
        ({"x": [1]}, TypeError, "list"),
        ({"grid": -1}, ValueError, "grid"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "one to three"),
        ({"block": 2048}, ValueError, "1 to 1024 threads"),
        ({"lds_bytes": 1 << 20}, ValueError, "bytes of LDS"),
        ({"workgroups": [1]}, ValueError, r"names 1, but the grid of assembly is \(1, 1, 1\)"),
    ],
)
def test_bad_input_is_named(execute, options, error, message):
    with pytest.raises(error, match=message):
        execute("", **options)


def test_a_bad_target_or_limit_is_named():
    with pytest.raises(ValueError, match="'gfx942'; use one of gfx950, gfx1250"):
        run_assembly("gfx942", "s_endpgm", {})
    with pytest.raises(ValueError, match="waves is 0"):
        Limits(waves=0)


def test_assembly_needs_no_compiler_and_no_sibling_package():
    program = """import sys, narrowgemm_emulator as emulator
emulator.run_assembly("gfx950", "s_endpgm", {})
print(sorted({name.split(".")[0] for name in sys.modules if name.startswith(("torch", "triton", "fly", "narrow"))}))"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout == "['narrowgemm_emulator']\n"
