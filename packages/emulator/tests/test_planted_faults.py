"""Each fault is planted in a snippet of assembly, beside the same snippet done right."""

import pickle

import numpy as np
import pytest

from narrowgemm_emulator import Fault, Limits, read_only

X = np.arange(128, dtype=np.int32)
BARRIER = "s_barrier_signal -1\ns_barrier_wait -1"
STORE = "global_store_b32 v1, v2, s[10:11]"
LOAD = "global_load_b32 v2, v1, s[8:9]\ns_wait_loadcnt 0"
COPY = f"{LOAD}\n{STORE}"
gfx950 = pytest.mark.parametrize("target", ["gfx950"])
gfx1250 = pytest.mark.parametrize("target", ["gfx1250"])


@pytest.fixture
def twins(execute):
    """The snippet gives `expected` as it is, and a fault of `kind` once `right` is replaced with `wrong`."""

    def check(body, right, wrong, kind, expected, **options):
        y = np.zeros_like(expected)
        execute(body, y=y, **options)
        np.testing.assert_array_equal(y, expected)
        assert right in body
        with pytest.raises(Fault) as caught:
            execute(body.replace(right, wrong, 1), y=np.zeros_like(expected), **options)
        assert caught.value.kind == kind
        return caught.value

    return check


def test_a_discarded_read_past_the_end(twins):
    fault = twins(f"{COPY}\nglobal_load_b32 v9, v1, s[8:9] offset:0", "offset:0", "offset:2", "out-of-bounds", X)
    assert (fault.argument, fault.byte_range, fault.workgroup) == ("x", range(510, 514), (0, 0, 0))
    assert fault.instruction.endswith("v9, v1, s[8:9] offset:2")
    assert "reads bytes [510, 514) of x" in str(fault)
    assert str(pickle.loads(pickle.dumps(fault))) == str(fault)


def test_a_write_before_the_start(twins):
    fault = twins(f"{COPY} offset:0", "offset:0", "offset:-4", "out-of-bounds", X)
    assert (fault.argument, fault.byte_range, fault.wave) == ("y", range(-4, 0), 0)


def test_a_scalar_read_past_the_end(twins):
    fault = twins(f"{COPY}\ns_load_b64 s[20:21], s[8:9], 504", "504", "508", "out-of-bounds", X)
    assert fault.byte_range == range(508, 516)


def test_a_null_pointer(execute):
    with pytest.raises(Fault, match="writes 4 bytes at 0x0, which is in no tensor"):
        execute(COPY, y=None)


def test_the_gap_of_a_strided_view(twins):
    x = np.arange(256, dtype=np.int32).reshape(128, 2)[:, 0]
    body = f"v_lshlrev_b32 v3, 3, v0\nglobal_load_b32 v2, v3, s[8:9]\ns_wait_loadcnt 0\n{STORE}"
    fault = twins(body, "v3, 3", "v3, 2", "out-of-bounds", 2 * X, x=x)
    assert fault.byte_range == range(4, 8)
    assert "gap" in fault.detail


def test_a_write_to_read_only_bytes_through_another_view(execute):
    both = np.zeros((128, 2), np.int32)
    both[:, 0] = X
    body = "v_lshlrev_b32 v1, 3, v0\n" + COPY + " offset:{}"
    with read_only(both[:, 0]):
        execute(body.format(4), x=both, y=both)
        with pytest.raises(Fault) as caught:
            execute(body.format(0), x=both, y=both)
    assert (caught.value.kind, caught.value.argument) == ("read-only", "y")
    execute(body.format(0), x=both, y=both)
    assert both.T.tolist() == [X.tolist()] * 2


def test_a_write_to_an_array_that_numpy_protects(execute):
    with pytest.raises(Fault, match="read-only"):
        execute(COPY, y=np.frombuffer(bytes(512), np.int32))


def test_a_register_used_before_its_load_is_counted(twins):
    body = f"global_load_b32 v2, v1, s[8:9]\nglobal_load_b32 v3, v1, s[8:9]\ns_wait_loadcnt 1\n{STORE}"
    assert "v2" in twins(body, "loadcnt 1", "loadcnt 2", "not-waited", X).detail


def test_a_register_overwritten_under_its_load(twins):
    twins(f"{LOAD}\nv_mov_b32 v2, v0\n{STORE}", "s_wait_loadcnt 0", "", "not-waited", X)


def test_scalar_loads_return_in_any_order(twins):
    body = f"s_load_b32 s20, s[8:9], 28\ns_load_b32 s21, s[8:9], 0\ns_wait_kmcnt 0\nv_mov_b32 v2, s20\n{STORE}"
    twins(body, "kmcnt 0", "kmcnt 1", "not-waited", np.full(128, 7, np.int32))


def test_a_wait_that_only_some_waves_execute(twins):
    body = f"""global_load_b32 v2, v1, s[8:9]
        s_cmp_eq_u32 s13, 1
        s_cbranch_scc1 skip
        s_wait_loadcnt 0
        skip: {STORE}"""
    assert twins(body, "s13, 1", "s13, 64", "not-waited", X).wave > 0


REVERSE = f"""
    ds_store_b32 v1, v0
    s_wait_dscnt 0 ; written
    {BARRIER} ; written
    v_sub_nc_u32 v3, 508, v1
    ds_load_b32 v2, v3
    s_wait_dscnt 0 ; read
    {BARRIER} ; read
    ds_store_b32 v1, v1
    s_wait_dscnt 0
    {STORE}"""


@pytest.mark.parametrize("after", ["written", "read"])
@pytest.mark.parametrize("dropped", ["s_wait_dscnt 0", BARRIER], ids=["wait", "barrier"])
def test_lds_needs_a_wait_and_a_barrier_between_waves(twins, dropped, after):
    fault = twins(REVERSE, f"{dropped} ; {after}", "", "lds-race", X[::-1].copy())
    assert (fault.argument, len(fault.byte_range)) == ("LDS", 4)
    assert fault.detail.startswith("reads" if after == "written" else "writes")


def test_waves_that_write_different_values_to_one_lds_word(twins):
    body = f"v_mov_b32 v3, 0\nv_mov_b32 v2, 5\nds_store_b32 v3, v2\n{STORE}"
    twins(body, "v2, 5", "v2, s13", "lds-race", np.full(128, 5, np.int32))


def test_waves_may_write_different_nans_to_one_lds_word(twins):
    body = f"v_mov_b32 v3, 0\nv_or_b32 v2, 0x7fc00000, s13\nds_store_b32 v3, v2\n{COPY}"
    twins(body, "0x7fc00000", "0x3f800000", "lds-race", X)


def test_waves_may_share_an_lds_word_byte_by_byte(twins):
    body = f"""v_and_b32 v3, 63, v0
        v_lshrrev_b32 v4, 6, v0
        v_lshl_add_u32 v3, v3, 1, v4
        ds_store_b8 v3, v0
        ds_load_u8 v2, v3 offset:0
        s_wait_dscnt 0
        {STORE}"""
    twins(body, "offset:0", "offset:1", "lds-race", X)


def test_an_lds_atomic_races_with_a_plain_read_but_not_with_atomics(twins):
    body = f"""v_mov_b32 v3, 0
        ds_store_b32 v3, v3
        s_wait_dscnt 0\n{BARRIER}
        ds_add_u32 v3, v0
        s_wait_dscnt 0\n{BARRIER} ; added
        ds_load_b32 v2, v3
        s_wait_dscnt 0\n{STORE}"""
    twins(body, f"{BARRIER} ; added", "", "lds-race", np.full(128, X.sum(), np.int32))


def test_lds_overrun(twins):
    fault = twins(f"ds_store_b32 v1, v0 offset:512\n{COPY}", "512", "516", "lds-overrun", X)
    assert fault.byte_range == range(1024, 1028)


READ_BACK = f"ds_load_b32 v2, v1\ns_wait_dscnt 0\n{STORE}"


@gfx950
@pytest.mark.parametrize(
    ("setup", "load", "capacity"),
    [("", "global_load_b32 v{}, v1, s[8:9]\n", 63), ("ds_store_b32 v1, v0\n", "ds_load_b32 v{}, v1\n", 15)],
    ids=["vmcnt", "lgkmcnt"],
)
def test_only_a_full_counter_stands_in_for_a_wait(twins, setup, load, capacity):
    twins(f"{setup}{load.format(2)}{load.format(3) * capacity}{STORE}", load.format(3), "", "not-waited", X)


@gfx950
def test_a_load_to_lds_that_was_not_waited_for(twins):
    body = f"s_lshl_b32 m0, s13, 2\nglobal_load_lds_dword v1, s[8:9]\ns_waitcnt vmcnt(0)\n{READ_BACK}"
    assert twins(body, "vmcnt(0)", "vmcnt(1)", "not-waited", X).argument == "LDS"


@gfx1250
def test_an_asynchronous_load_that_was_not_waited_for(twins):
    body = f"global_load_async_to_lds_b32 v1, v1, s[8:9]\ns_wait_asynccnt 0\n{READ_BACK}"
    twins(body, "asynccnt 0", "loadcnt 0", "not-waited", X)


def tensor_descriptor(pointer):
    """Each wave's 32 dwords, as a row, at the same offset in LDS and in the tensor."""
    fields = {20: 1, 21: "s14", 24: 2 << 16, 25: 32 << 16, 26: 1 << 16, 27: 32 << 16, 28: 1, 29: 32, 30: 0, 31: 0}
    moves = "\n".join(f"s_mov_b32 s{register}, {value}" for register, value in fields.items())
    return f"s_lshl_b32 s14, s13, 2\n{moves}\ns_add_co_u32 s22, s{pointer}, s14\ns_mov_b32 s23, s{pointer + 1}"


@gfx1250
def test_a_tensor_load_that_was_not_waited_for(twins):
    body = f"{tensor_descriptor(8)}\ntensor_load_to_lds s[20:23], s[24:31]\ns_wait_tensorcnt 0\n{READ_BACK}"
    twins(body, "tensorcnt 0", "tensorcnt 1", "not-waited", X)


@gfx1250
def test_lds_overwritten_under_a_tensor_store(twins):
    body = f"""{tensor_descriptor(10)}
        ds_store_b32 v1, v0
        s_wait_dscnt 0
        tensor_store_from_lds s[20:23], s[24:31]
        s_wait_tensorcnt 0
        ds_store_b32 v1, v1"""
    twins(body, "s_wait_tensorcnt 0", "", "not-waited", X)


@gfx1250
def test_a_write_between_signal_and_wait_is_not_published(twins):
    store, signal = "ds_store_b32 v1, v0\ns_wait_dscnt 0", "s_barrier_signal -1"
    body = f"{store}\n{signal}\ns_barrier_wait -1\nv_xor_b32 v3, 128, v1\nds_load_b32 v2, v3\ns_wait_dscnt 0\n{STORE}"
    twins(body, f"{store}\n{signal}", f"{signal}\n{store}", "lds-race", X ^ 32)


PAIRS = f"""
    s_lshr_b32 s14, s13, 6
    s_add_co_u32 m0, s14, 0x20001
    s_barrier_join m0
    ds_store_b32 v1, v0
    s_wait_dscnt 0
    s_barrier_signal m0
    s_barrier_wait 1
    v_xor_b32 v3, 128, v1
    ds_load_b32 v2, v3
    s_wait_dscnt 0
    {STORE}"""


@gfx1250
def test_a_named_barrier_orders_only_its_members(twins):
    twins(PAIRS, "v3, 128", "v3, 256", "lds-race", X ^ 32)


@gfx1250
def test_a_named_barrier_with_too_few_waves(twins):
    assert "only 2 of its 3 waves" in twins(PAIRS, "0x20001", "0x30001", "barrier", X ^ 32).detail


def test_a_barrier_that_one_wave_skips(twins):
    body = f"s_cmp_eq_u32 s13, 1\ns_cbranch_scc1 skip\n{BARRIER}\nskip: {COPY}"
    assert "waves [0]" in twins(body, "s13, 1", "s13, 0", "barrier", X).detail


def test_a_runaway_loop(twins):
    body = f"s_mov_b32 s20, 100\nloop: s_sub_u32 s20, s20, 2\ns_cmp_lg_u32 s20, 0\ns_cbranch_scc1 loop\n{COPY}"
    twins(body, "s20, 100", "s20, 101", "runaway", X, limits=Limits(instructions=1000))


def test_a_trap(twins):
    twins(f"s_cmp_eq_u32 s12, 0\ns_cbranch_scc1 fine\ns_trap 2\nfine: {COPY}", "s12, 0", "s12, 1", "trap", X)


@pytest.mark.parametrize("groups", [2, 1500], ids=["one batch", "several batches"])
def test_two_workgroups_that_write_one_byte(twins, groups):
    body = f"""s_cmp_eq_u32 s12, {groups - 1}
        s_cselect_b32 s14, s12, s12
        v_lshl_add_u32 v3, s14, 7, v0
        global_store_b8 v3, v0, s[10:11]"""
    fault = twins(body, "s12, s12", "0, s12", "global-race", np.tile(X, groups).astype(np.uint8), grid=groups)
    named = {str(fault.workgroup), *(name for name in ("(0, 0, 0)", f"({groups - 1}, 0, 0)") if name in fault.detail)}
    assert (fault.argument, named) == ("y", {"(0, 0, 0)", f"({groups - 1}, 0, 0)"})


def test_workgroups_may_share_a_word_through_atomics(twins, target):
    add = "global_atomic_add" if target == "gfx950" else "global_atomic_add_u32"
    twins(f"{LOAD}\n{add} v1, v2, s[10:11]", add, "global_store_b32", "global-race", 3 * X, grid=3)


def test_a_read_of_what_another_workgroup_wrote(twins):
    body = f"""v_lshl_add_u32 v1, s12, 9, v1
        v_mov_b32 v2, v0
        {STORE}
        v_xor_b32 v3, 4, v1
        global_load_b32 v4, v3, s[10:11]"""
    twins(body, "v3, 4", "v3, 512", "global-race", np.tile(X, 2), grid=2)


def buffer_descriptor(target, size):
    if target == "gfx950":
        return f"s_mov_b64 s[20:21], s[8:9]\ns_mov_b32 s22, {size}\ns_mov_b32 s23, 0x27000"
    return f"s_mov_b32 s20, s8\ns_or_b32 s21, s9, {size % 128 << 25}\ns_mov_b32 s22, {size // 128}\ns_mov_b32 s23, 0"


@pytest.mark.parametrize(("size", "kind"), [(404, "out-of-bounds"), (398, "unsettled")], ids=["too long", "straddled"])
def test_a_buffer_descriptor_of_the_wrong_size(twins, target, size, kind):
    right, wrong = buffer_descriptor(target, 400), buffer_descriptor(target, size)
    body = f"{right}\nbuffer_load_b32 v2, v1, s[20:23], null offen\ns_wait_loadcnt 0\n{STORE}"
    assert twins(body, right, wrong, kind, np.where(X < 100, X, 0), x=X[:100].copy()).argument == "x"


def test_a_buffer_access_that_only_its_scalar_offset_puts_out_of_range(twins, target):
    body = f"""{buffer_descriptor(target, 512)}
        s_mov_b32 s24, 0
        buffer_load_b32 v2, v1, s[20:23], s24 offen
        s_wait_loadcnt 0\n{STORE}"""
    twins(body, "s24, 0", "s24, 4", "unsettled", X)


@pytest.mark.parametrize(("right", "wrong"), [("v4, 3.0", "v4, 0x7fc00000"), ("v12, 1.0", "v12, 0x7f800000")])
def test_an_fp4_conversion_of_nan_or_with_exponent_255(twins, target, right, wrong):
    moves = "\n".join(f"v_mov_b32 v{register}, 3.0" for register in range(4, 12))
    convert = "pk_fp4_f32 v2, v4, v5" if target == "gfx950" else "pk8_fp4_f32 v2, v[4:11]"
    body = f"{moves}\nv_mov_b32 v12, 1.0\nv_cvt_scalef32_{convert}, v12\nv_and_b32 v2, 255, v2\n{STORE}"
    twins(body, right, wrong, "unsettled", np.full(128, 0x55, np.int32))
