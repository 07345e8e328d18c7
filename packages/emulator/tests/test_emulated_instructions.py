"""Instructions against values worked out from AMD's manuals, and the refusal of what is not modelled."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from narrowgemm_emulator import Unsupported, run_assembly
from narrowgemm_emulator._isa import numbers
from narrowgemm_emulator._machine.views import view_of

STORE = "global_store_b32 v1, v2, s[10:11]"
ONE, TWO, INFINITY, NAN, SIGN = 0x3F800000, 0x40000000, 0x7F800000, 0x7FC00000, 0x80000000

# The instruction, then v2 to v5 before it, then v2 after it.
VECTOR_CASES = [
    ("v_perm_b32 v2, v3, v4, v5", [0, 0x88776655, 0x44332211, 0x0D0C0B04], 0xFF00FF55),
    ("v_bfe_i32 v2, v3, 4, 8", [0, 0xF80], 0xFFFFFFF8),
    ("v_bfe_u32 v2, v3, 28, 8", [0, 0xF0000000], 15),
    ("v_bfe_u32 v2, v3, 0, 32", [9, 0xFFFF], 0),
    ("v_alignbit_b32 v2, v3, v4, 40", [0, 0x11223344, 0x55667788], 0x44556677),
    ("v_mul_i32_i24 v2, v3, v4", [0, 0x7FFFFFFF, 3], 0xFFFFFFFD),
    ("v_mul_hi_i32 v2, v3, v4", [0, 0xFFFFFFFF, 2], 0xFFFFFFFF),
    ("v_sub_nc_u32 v2, v3, v4 clamp", [9, 1, 2], 0),
    ("v_ashrrev_i32 v2, 33, v3", [0, SIGN], 0xC0000000),
    ("v_bitop3_b32 v2, v3, v4, v5 bitop3:0xca", [0, 0xF0, 0xCC, 0xAA], 0xCA),
    ("v_bfrev_b32 v2, v3", [0, 0x00010006], 0x60008000),
    ("v_bcnt_u32_b32 v2, v3, 5", [0, 0x80000007], 9),
    ("v_med3_i32 v2, v3, -4, 4", [0, SIGN], 0xFFFFFFFC),
    ("v_max_f32 v2, v3, v4", [9, SIGN, 0], 0),
    ("v_min_f32 v2, v3, v4", [9, 0, SIGN], SIGN),
    ("v_max_f32 v2, v3, v4", [0, ONE, NAN], ONE),
    ("v_maximum3_f32 v2, v3, v4, v3", [0, ONE, NAN], NAN),
    ("v_add_f32 v2, -|v3|, v4", [0, ONE | SIGN, TWO], ONE),
    ("v_add_f32 v2, v3, v3 clamp", [0, TWO], ONE),
    ("v_cvt_i32_f32 v2, v3", [0, INFINITY], 0x7FFFFFFF),
    ("v_cvt_u32_f32 v2, v3", [9, NAN], 0),
    ("v_cvt_f32_ubyte2 v2, v3", [0, 0x00020000], TWO),
    ("v_ldexp_f32 v2, v3, v4", [0, ONE, -149 % 2**32], 1),
    ("v_rcp_f32 v2, v3", [0, 1], INFINITY),
    ("v_cvt_pk_bf16_f32 v2, v3, v4", [0, 0x3F808000, 0x3F818000], 0x3F823F80),
    ("v_pk_add_f16 v2, v3, v4 op_sel:[1,0] op_sel_hi:[0,0] neg_hi:[0,1]", [0, 0x42004000, 0x3C00], 0x3C004400),
    ("v_pk_lshlrev_b16 v2, 4, v3 op_sel_hi:[0,1]", [0, 0xF001F002], 0x00100020),
    ("v_fma_mix_f32 v2, v3, v4, 0 op_sel:[1,0,0] op_sel_hi:[1,0,0]", [0, 0x40000000, ONE], TWO),
    ("v_cvt_pk_fp8_f32 v2, v3, v4 op_sel:[0,0,1]", [0x1234, ONE, 0x44000000], 0x7F381234),
    ("v_cvt_pk_bf8_f32 v2, v3, v4", [0x12340000, ONE | SIGN, 0x48000000], 0x12347CBC),
]
GFX950_CASES = [
    ("v_add_u16 v2, v3, v4", [0xFFFFFFFF, 0xFFFF, 2], 1),
    ("v_fma_f16 v2, v3, v3, 0 op_sel:[1,0,0,1]", [0x1234, 0x40003C00], 0x40001234),
    ("v_or_b32_sdwa v2, sext(v3), v4 dst_sel:WORD_1 src0_sel:BYTE_1 src1_sel:DWORD", [7, 0x8000, 1], 0xFF810000),
    ("v_cvt_scalef32_pk_fp4_f32 v2, v3, v4, 0.5 op_sel:[0,0,0,1]", [0x11111111, ONE, TWO | SIGN], 0x11E41111),
    ("v_cvt_scalef32_pk_bf16_fp4 v2, v3, v4 op_sel:[1,0,0]", [0, 0xF200, 0x40700000], 0xC1404000),
    ("v_cvt_scalef32_f16_fp8 v2, v3, 2.0 op_sel:[1,0,1]", [0x1234, 0x3800], 0x40001234),
    ("v_ffbh_u32 v2, v3", [0, 0x00010000], 15),
]
GFX1250_CASES = [
    ("v_add_nc_u16 v2.h, v3.l, v4.h", [0x1234, 0xFFFF, 0x00030000], 0x00021234),
    ("v_dual_mov_b32 v3, v4 :: v_dual_mov_b32 v2, v3", [0, 1, 2], 1),
    ("v_cvt_f32_fp8 v2, v3 byte_sel:2", [0, 0x00400000], TWO),
    ("v_cvt_f16_fp8 v2.h, v3 byte_sel:1", [0x1234, 0x3800], 0x3C001234),
    ("v_dot4_i32_iu8 v2, v3, v4, 1 neg_lo:[1,0,0]", [0, 0x02FF, 0x80FF], 2),
    ("v_mov_b32 v0 /*v256*/, v3\nv_mov_b32 v2, v0 /*v256*/", [0, 77], 77),
]


@pytest.mark.parametrize(
    ("target", "instruction", "before", "after"),
    [("gfx950", *case) for case in VECTOR_CASES + GFX950_CASES]
    + [("gfx1250", *case) for case in VECTOR_CASES + GFX1250_CASES],
)
def test_vector_instruction(execute, instruction, before, after):
    y, moves = np.zeros(128, np.uint32), [f"v_mov_b32 v{2 + n}, {value:#x}" for n, value in enumerate(before)]
    execute("\n".join([*moves, instruction, STORE]), y=y)
    assert y.tolist() == [after] * 128


@pytest.mark.parametrize(
    ("instructions", "result", "scc"),
    [
        ("s_add_u32 s20, -1, 2", 1, 1),
        ("s_add_i32 s20, -1, 2", 1, 0),
        ("s_add_i32 s20, 0x7fffffff, 1", SIGN, 1),
        ("s_sub_u32 s21, 0, 1\ns_subb_u32 s20, 5, 2", 2, 0),
        ("s_movk_i32 s20, 0xfffe\ns_addk_i32 s20, 0xffff", 0xFFFFFFFD, 0),
        ("s_lshl2_add_u32 s20, 0x40000001, 3", 7, 1),
        ("s_bfe_i32 s20, 0xc0, 0x40004", 0xFFFFFFFC, 1),
        ("s_andn2_b32 s20, 6, 7", 0, 0),
        ("s_min_i32 s20, -1, 1", 0xFFFFFFFF, 1),
        ("s_mov_b32 s20, 0\ns_bitset1_b32 s20, 35\ns_bitcmp1_b32 s20, 3", 8, 1),
        ("s_lshr_b64 s[20:21], -1, 60", 15, 1),
    ],
)
def test_scalar_instruction_and_its_condition_code(execute, instructions, result, scc):
    y = np.zeros(2, np.uint32)
    store = "s_cselect_b32 s21, 1, 0\nv_mov_b32 v2, s20\nv_mov_b32 v3, s21\nglobal_store_b64 v1, v[2:3], s[10:11]"
    execute(f"{instructions}\n{store}", y=y, block=1)
    assert y.tolist() == [result, scc]


@pytest.mark.parametrize(
    ("instruction", "source"),
    [
        ("v_mov_b32_dpp v2, v0 quad_perm:[1,0,3,2]", lambda lane: lane ^ 1),
        ("v_mov_b32_dpp v2, v0 row_shr:3", lambda lane: lane - 3 if lane % 16 >= 3 else -1),
        ("v_mov_b32_dpp v2, v0 row_shl:3 bound_ctrl:1", lambda lane: lane + 3 if lane % 16 < 13 else 0),
        ("v_mov_b32_dpp v2, v0 row_ror:1 bank_mask:0x1", lambda n: n - n % 16 + (n - 1) % 16 if n % 16 < 4 else -1),
        ("ds_swizzle_b32 v2, v0 offset:swizzle(SWAP,16)", lambda lane: lane ^ 16),
        ('ds_swizzle_b32 v2, v0 offset:swizzle(BITMASK_PERM,"ppi10")', lambda lane: lane & ~3 ^ 4 | 2),
        ("v_xor_b32 v3, 20, v1\nds_bpermute_b32 v2, v3, v0", lambda lane: lane ^ 5),
        ("v_mov_b32 v3, v0\nv_permlane16_swap_b32 v2, v3", lambda lane: lane - 16 if lane & 16 else -1),
    ],
)
def test_lane_exchange(execute, instruction, source):
    y = np.zeros(128, np.int32)
    execute(f"v_mov_b32 v2, -1\n{instruction}\ns_wait_dscnt 0\n{STORE}", y=y)
    assert y.tolist() == [source(lane) for lane in range(128)]


def test_a_long_branch(execute, target):
    distance = "(.LBB0_1-.Lpost_getpc0)"
    branch = f"""s_getpc_b64 s[20:21]
        .Lpost_getpc0: s_add_u32 s20, s20, {distance}&4294967295
        s_addc_u32 s21, s21, {distance}>>32
        s_setpc_b64 s[20:21]"""
    y = np.zeros(128, np.int32)
    branch = branch if target == "gfx950" else "s_add_pc_i64 .LBB0_1-.Lpost_addpc0\n.Lpost_addpc0:"
    execute(f"v_mov_b32 v2, 1\n{branch}\nv_mov_b32 v2, 2\n.LBB0_1: {STORE}", y=y)
    assert y.tolist() == [1] * 128


def test_registers_and_lds_start_as_nan(execute):
    y = np.zeros(256, np.float32)
    execute(f"{STORE}\nds_load_b32 v2, v1\ns_wait_dscnt 0\n{STORE} offset:512", y=y)
    assert np.isnan(y).all()


def test_a_fused_multiply_add_rounds_once():
    a, b, c = (np.array([value], np.float32) for value in (1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80))
    assert numbers.fma(a, b, c).astype(np.float32) == 1 + 2.0**-11 + 2.0**-23
    assert numbers.fma(a, b, -c).astype(np.float32) == 1 + 2.0**-11


@settings(deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e150, 1e150), min_size=2, max_size=2), st.floats(-2, 2))
def test_a_double_fused_multiply_add_is_exact_under_cancellation(factors, share):
    a, b = factors
    with np.errstate(all="ignore"):
        for c in (-a * b, share * a * b):
            assert numbers.fma(*np.array([[a], [b], [c]])) == float(Fraction(a) * Fraction(b) + Fraction(c))


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), max_size=3), st.sampled_from([1, 2, 4, 16]))
def test_a_view_holds_exactly_its_elements_bytes(axes, size):
    shape, strides = [count for count, _ in axes], [2 * stride for _, stride in axes]
    view = view_of(np.lib.stride_tricks.as_strided(np.zeros(400, np.int16)[200:], shape, strides))
    held = {int(np.dot(index, strides)) + byte for index in itertools.product(*map(range, shape)) for byte in (0, 1)}
    offsets = np.arange(-200, 200)
    expected = [held.issuperset(range(offset, offset + size)) for offset in offsets]
    assert view.holds(offsets + view.pointer - view.start, size).tolist() == expected


@pytest.mark.parametrize(
    ("instruction", "named"),
    [
        ("v_frobnicate_b32 v2, v0", "the opcode v_frobnicate_b32"),
        ("v_cvt_sr_fp8_f32 v2, v0, v0", "the opcode v_cvt_sr_fp8_f32"),
        ("v_add_f32 v2, v0, v0 sparkle:1", "the modifier sparkle"),
        ("v_add_f32 v2, v0, v0 mul:2", "output multiplier"),
        ("v_add_f32 v2, v0", "with 2 operands"),
        ("ds_load_b32 v2, v1 gds", "the modifier gds"),
        ("buffer_load_b32 v2, v1, s[20:23], 0 idxen", "idxen"),
        ("v_mov_b32 v2, src_shared_base", "src_shared_base"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", "HW_REG_MODE, 0, 2"),
        ("v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[4:9], v[10:17], 0 cbsz:2", "cbsz:2"),
        ("s_barrier_signal -3", "cluster"),
        ("s_branch nowhere", "nowhere"),
        (".long 0xbf800000", ".long"),
        ("s_set_vgpr_msb 0x40", "s_set_vgpr_msb"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name_before_anything_runs(execute, instruction, named):
    y = np.zeros(128, np.int32)
    with pytest.raises(Unsupported, match=named):
        execute(f"v_mov_b32 v2, 1\n{STORE}\n{instruction}", y=y)
    assert not y.any()


@pytest.mark.parametrize(
    ("target", "instruction", "named"),
    [
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[4:11], v[4:11], 0, v0, 1.0", "constant 1.0"),
        ("gfx1250", "v_wmma_scale_f32_16x16x128_f8f6f4 v[0:7], v[8:23], v[8:23], 0, 0, v0", "constant 0"),
        ("gfx1250", "v_cvt_scale_pk8_bf16_fp4 v[4:7], v0, v1 scale_sel:2", "scale_sel:2"),
        ("gfx1250", "v_pk_mul_bf16 v2, v0, 1.0", "bfloat16 constant"),
    ],
)
def test_a_form_on_which_sources_disagree_is_refused(execute, instruction, named):
    with pytest.raises(Unsupported, match=named) as caught:
        execute(instruction)
    assert "public sources disagree" in str(caught.value)


def test_a_descriptor_mode_is_refused_with_its_instruction(execute):
    with pytest.raises(Unsupported, match=r"swizzle.*buffer_load"):
        execute("s_mov_b64 s[20:21], -1\ns_mov_b64 s[22:23], -1\nbuffer_load_b32 v2, v1, s[20:23], null offen")


def test_a_kernel_mode_is_refused(target):
    text = "k:\ns_endpgm\n.amdhsa_kernel k\n.amdhsa_float_denorm_mode_32 0\n.end_amdhsa_kernel"
    with pytest.raises(Unsupported, match="float_denorm_mode_32 0"):
        run_assembly(target, text, {})
