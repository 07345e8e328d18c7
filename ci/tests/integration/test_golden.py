"""Our bytes against other projects'. Each deliberate difference has a test that names it."""

from pathlib import Path

import numpy as np
import pytest
import torch

import narrowgemm as ng
from narrowgemm._tensor.arrays import to_numpy
from narrowgemm_formats import ELEMENTS, INT4_PACKINGS, ROUNDINGS, TILINGS, decode_e8m0, to_fnuz, unpack_nibbles

assert_equal = np.testing.assert_array_equal


def golden(name):
    return np.load(Path(__file__).parents[2] / "golden" / f"{name}.npz")


def ours(x, format, **options):
    q = ng.quantize(torch.from_numpy(x), format, **options)
    return to_numpy(q.data), to_numpy(q.scale)


def theirs(vectors, prefix):
    return vectors[f"{prefix}_q"].view(np.uint8), vectors[f"{prefix}_scale"]


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_fp8_casts(name):
    casts, element = golden("casts"), ELEMENTS[name]
    assert_equal(element.decode(casts["codes"]), casts[f"{name}_decode"])
    assert_equal(element.decode(element.encode(casts["x"])), element.decode(casts[f"{name}_clamped"]))


def test_e2m1_and_e8m0_casts():
    casts, e2m1 = golden("casts"), ELEMENTS["e2m1"]
    numbers = ~np.isnan(casts["x"])
    assert_equal(decode_e8m0(casts["codes"]), casts["e8m0_decode"])
    assert_equal(e2m1.decode(unpack_nibbles(casts["codes"][:, None])), casts["e2m1_pair_decode"])
    assert_equal(e2m1.encode(casts["x"][numbers]), casts["e2m1_aiter"][numbers])


def test_unlike_vllm_we_keep_nan_when_converting_to_fnuz():
    casts = golden("casts")
    (codes, factor), nan = to_fnuz(casts["codes"], "e4m3fn"), casts["codes"] & 0x7F == 0x7F
    assert_equal(codes, np.where(nan, 0x80, casts["fn_to_fnuz_codes"]))
    assert factor == casts["fn_to_fnuz_scale_factor"]


MX_PEERS = [
    *(("mxfp4", rule, f"{peer}_{rule}") for rule in ROUNDINGS for peer in ("torchao", "aiter_torch")),
    *(("mxfp8", rule, f"torchao_e4m3_{rule}") for rule in ROUNDINGS),
    *(("e5m2:e8m0:1x32", rule, f"torchao_e5m2_{rule}") for rule in ("floor", "rceil")),
    ("mxfp4", None, "aiter_triton"),
    ("mxfp8", None, "aiter_torch_e4m3_rceil"),
]


@pytest.mark.parametrize("inputs", ["bf16", "f32"])
@pytest.mark.parametrize(("format", "rounding", "peer"), MX_PEERS)
def test_mx_bytes(format, rounding, peer, inputs):
    vectors = golden(f"{'mxfp4' if format == 'mxfp4' else 'mxfp8'}_{inputs}")
    (data, scale), (peer_data, peer_scale) = ours(vectors["x"], format, rounding=rounding), theirs(vectors, peer)
    agree = scale == peer_scale
    takes_a_rounded_logarithm = peer.startswith("torchao") and rounding == "rceil" and inputs == "f32"
    assert (~agree).sum() in ((1, 2) if takes_a_rounded_logarithm else (0,))
    assert_equal(data.reshape(*agree.shape, -1)[agree], peer_data.reshape(*agree.shape, -1)[agree])


@pytest.mark.parametrize(("peer", "zero_block_scale"), [("quark_even", 1), ("ct", 0)])
def test_unlike_quark_and_ct_we_keep_the_sign_of_zero(peer, zero_block_scale):
    vectors, e2m1 = golden("mxfp4_bf16"), ELEMENTS["e2m1"]
    (data, scale), (peer_data, peer_scale) = ours(vectors["x"], "mxfp4"), theirs(vectors, peer)
    codes, peer_codes = unpack_nibbles(data), unpack_nibbles(peer_data)
    assert_equal(np.where(scale == 0, zero_block_scale, scale), peer_scale)
    assert_equal(e2m1.decode(codes), e2m1.decode(peer_codes))
    assert set(codes[codes != peer_codes].tolist()) == {8}


@pytest.mark.parametrize(
    ("peer", "rounding", "zero_block_scale"), [("quark_a8w4_e4m3", "rceil", 19), ("quark_e4m3_even", "even", 1)]
)
def test_unlike_quark_a_zero_block_has_scale_byte_0(peer, rounding, zero_block_scale):
    vectors, fp8 = golden("mxfp8_bf16"), ELEMENTS["e4m3fn"]
    (data, scale), (peer_data, peer_scale) = ours(vectors["x"], "mxfp8", rounding=rounding), theirs(vectors, peer)
    assert (scale == 0).any()
    assert_equal(np.where(scale == 0, zero_block_scale, scale), peer_scale)
    assert_equal(fp8.decode(data), fp8.decode(peer_data))


@pytest.mark.parametrize("peer", ["aiter_triton_e4m3", "ct_e4m3"])
def test_unlike_aiters_triton_and_ct_an_mxfp8_maximum_of_448_keeps_its_scale(peer):
    vectors = golden("mxfp8_bf16")
    mantissas = np.frexp(np.abs(vectors["x"]).reshape(17, -1, 32).max(-1))[0]
    assert (mantissas == 0.875).any()
    assert_equal(ours(vectors["x"], "mxfp8")[1] + (mantissas == 0.875), theirs(vectors, peer)[1])


def test_unlike_most_peers_we_mark_every_nan_or_infinite_block():
    vectors = golden("mxfp4_special")
    (data, scale), special = ours(vectors["x"], "mxfp4"), ~np.isfinite(vectors["x"]).all(1)
    assert_equal(scale[:, 0] == 255, special)
    assert not data[special].any()
    assert all((vectors[f"{peer}_scale"][special] != 255).any() for peer in ("torchao_even", "aiter_triton", "ct"))


@pytest.mark.parametrize(
    ("format", "peer"),
    [
        ("fp8_row", "aiter_token_e4m3fn"),
        ("bf8_row", "aiter_token_e5m2"),
        ("fp8_tensor", "aiter_tensor_e4m3fn"),
        ("fp8_group128", "aiter_group128_e4m3fn"),
    ],
)
def test_fp8_bytes_with_float_scales(format, peer):
    vectors = golden("scaled8")
    for part, peer_part in zip(ours(vectors["x"], format), theirs(vectors, peer), strict=True):
        assert_equal(part.ravel(), peer_part.ravel())


@pytest.mark.parametrize("peer", ["ct_channel_e4m3fn", "torchao_row_e4m3fn"])
def test_unlike_ct_and_torchao_a_zero_row_has_scale_1(peer):
    vectors = golden("scaled8")
    (data, scale), (peer_data, peer_scale) = ours(vectors["x"], "fp8_row"), theirs(vectors, peer)
    others, fp8 = np.arange(9) != 1, ELEMENTS["e4m3fn"]
    assert scale[1] == 1 != peer_scale[1]
    assert_equal(scale[others], peer_scale[others])
    assert_equal(fp8.decode(data[others]), fp8.decode(peer_data[others]))


@pytest.mark.parametrize(("format", "peer"), [("int8_row", "aiter_token_int8"), ("int8_tensor", "aiter_tensor_int8")])
def test_unlike_aiter_we_round_int8_and_do_not_truncate(format, peer):
    vectors = golden("scaled8")
    data, scale = ours(vectors["x"], format)
    assert_equal(scale.ravel(), vectors[f"{peer}_scale"].ravel())
    assert_equal(data.view(np.int8), np.rint(vectors["x"] / scale))
    assert_equal(vectors[f"{peer}_q"], np.trunc(vectors["x"] / scale))


def test_unlike_ct_and_torchao_an_int8_scale_divides_by_127_and_not_127_5():
    vectors, ordinary = golden("scaled8"), [0, 2, 3, 4, 6, 7, 8]
    for peer in ("ct_channel_int8", "torchao_row_int8"):
        np.testing.assert_allclose(
            ours(vectors["x"], "int8_row")[1][ordinary] * 127, vectors[f"{peer}_scale"][ordinary] * 127.5, rtol=2e-7
        )


@pytest.mark.parametrize(
    ("packing", "array"),
    [
        ("compressed_tensors", "ct_packed"), ("gptq", "gptq_packed"), ("awq", "awq_packed"),
        ("awq", "quark_uint4_reorder"),
        ("quark_reorder", "quark_int4_reorder"), ("quark_order", "quark_int4_order"),
        ("quark_channel", "quark_int4_channel_reorder"), ("aiter", "aiter_packed"),
    ],
)  # fmt: skip
def test_int4_packings(packing, array):
    vectors = golden("int4")
    assert_equal(INT4_PACKINGS[packing].pack(vectors["values"]), vectors[array].view(np.int32))


def test_a_compressed_tensors_int4_weight_dequantizes_to_its_values():
    vectors = golden("int4")
    values = INT4_PACKINGS["compressed_tensors"].unpack(vectors["ct_sym_packed"], vectors["w"].shape)
    parts = (torch.from_numpy(part) for part in (INT4_PACKINGS["plain"].pack(values), vectors["ct_sym_scale"]))
    assert_equal(ng.dequantize(ng.QTensor.from_parts(*parts, "int4_group128")), vectors["ct_sym_dequant"])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("tiling", "source", "array"),
    [
        *(("weight_16x16", "w", name) for name in ("w_16x16", "w_gfx1250", "w_flydsl_w4")),
        ("weight_32x16", "w", "w_32x16"),
        *(("scale_gfx950", "scale", name) for name in ("scale_flydsl_w4", "scale_gfx950_triton")),
        *((f"scale_gfx1250_{tile}", "scale", f"scale_gfx1250_{tile}") for tile in ("32x4", "16x4", "32x8")),
        ("scale_gfx1250_32x4", "scale_ragged", "scale_ragged_gfx1250_32x4"),
    ],
)  # fmt: skip
def test_preshuffles(tiling, source, array, convert):
    vectors = golden("shuffle")
    assert_equal(TILINGS[tiling].shuffle(convert(vectors[source])).ravel(), vectors[array].ravel())


def test_unlike_aiter_we_pad_gfx950_scales_with_ones_and_only_to_a_tile():
    vectors = golden("shuffle")
    shuffled, peer = TILINGS["scale_gfx950"].shuffle(vectors["scale_ragged"]), vectors["scale_ragged_gfx950"]
    assert (shuffled.shape, peer.shape) == ((64, 16), (256, 16))
    assert_equal(shuffled, np.where(peer == 0, 127, peer)[:64])
    q = ng.QTensor.from_parts(
        torch.zeros(37, 192, dtype=torch.uint8), torch.from_numpy(peer), "mxfp4", layout="aiter_gfx950_scales"
    )
    assert_equal(q.plain().scale, vectors["scale_ragged"])


@pytest.mark.parametrize(
    ("output", "a", "w"),
    [
        ("int8_out", ("int8_a", "int8_a_scale", "int8_row"), ("int8_w", "int8_w_scale", "int8_row")),
        ("fp8_out", ("fp8_a", "fp8_a_scale", "fp8_row"), ("fp8_w", "fp8_w_scale", "fp8_row")),
        ("block_out", ("block_a", "block_a_scale", "fp8_group128"), ("fp8_w", "block_w_scale", "fp8_block128")),
        ("a4w4_out", ("mxfp4_a", "mxfp4_a_scale", "mxfp4"), ("mxfp4_w", "mxfp4_w_scale", "mxfp4")),
        ("a8w4_mx_out", ("mxfp8_a", "mxfp8_a_scale", "mxfp8"), ("mxfp4_w", "mxfp4_w_scale", "mxfp4")),
        ("a8w4_row_out", ("fp8_a", "fp8_a_scale", "fp8_row"), ("mxfp4_w", "mxfp4_w_scale", "mxfp4")),
    ],
)
def test_products(output, a, w):
    vectors = {name: torch.from_numpy(array) for name, array in golden("gemm").items()}
    a, w = (ng.QTensor.from_parts(vectors[data], vectors[scale], format) for data, scale, format in (a, w))
    y = ng.gemm(
        a, w, bias=vectors["bias"].view(-1) if output in ("int8_out", "fp8_out") else None, out_dtype=torch.float32
    )
    torch.testing.assert_close(y, vectors[output], rtol=0, atol=5e-7 * vectors[output].abs().max())


def test_gpt_oss_blocks_are_plain_mxfp4():
    vectors = golden("gptoss")
    q = ng.QTensor.from_parts(
        torch.from_numpy(vectors["blocks"]).flatten(2), torch.from_numpy(vectors["scales"]), "mxfp4"
    )
    assert_equal(ng.dequantize(q).mT, vectors["dequant"])
