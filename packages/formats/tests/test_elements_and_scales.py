import ml_dtypes
import numpy as np
import pytest

from narrowgemm_formats import (
    ELEMENTS,
    FORMATS,
    Format,
    decode_e8m0,
    decode_scale,
    float_scale,
    from_fnuz,
    mx_scale,
    to_fnuz,
)

ALL_CODES = np.arange(256, dtype=np.uint8)
EVERY_BF16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
EVERY_FP16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def nearest_even(values, element):
    """An independent encoder: search the grid, and break a tie towards the even code."""
    grid = element.values[: 1 << (element.bits - 1)].astype(np.float64)
    grid = grid[np.isfinite(grid)]
    sizes = np.minimum(np.abs(values.astype(np.float64)), element.largest)
    above = np.searchsorted(grid, sizes).clip(1)
    margin = (grid[above] - sizes) - (sizes - grid[above - 1])
    return np.copysign(grid[above - ((margin > 0) | ((margin == 0) & (above % 2 == 1)))], values)


@pytest.mark.parametrize("element", ELEMENTS.values(), ids=lambda element: element.name)
def test_encode_is_nearest_even_and_saturates(element):
    grid = np.unique(element.values[np.isfinite(element.values)])
    ties = (grid[1:] + grid[:-1]) / 2
    values = np.concatenate([EVERY_BF16, EVERY_FP16, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    values = values[~np.isnan(values)]
    decoded, expected = element.decode(element.encode(values)), nearest_even(values, element)
    np.testing.assert_array_equal(decoded, expected)
    if not element.is_integer and not element.name.endswith("fnuz"):
        np.testing.assert_array_equal(np.signbit(decoded), np.signbit(values))


def test_nan_and_negative_zero_codes():
    codes = {name: element.encode([np.nan, -np.nan, -1e-10]).tolist() for name, element in ELEMENTS.items()}
    assert codes == {
        "e2m1": [0, 0, 8], "e4m3fn": [0x7F, 0x7F, 0x80], "e5m2": [0x7F, 0x7F, 0x80], "e4m3fnuz": [0x80, 0x80, 0],
        "e5m2fnuz": [0x80, 0x80, 0], "int8": [0, 0, 0], "int4": [0, 0, 0],
    }  # fmt: skip


def test_readers_accept_the_most_negative_integers():
    assert ELEMENTS["int8"].decode(np.uint8([0x80, 0xFF, 0x7F])).tolist() == [-128, -1, 127]
    assert ELEMENTS["int4"].decode(np.uint8([8, 15, 7])).tolist() == [-8, -1, 7]


def test_e8m0_has_a_subnormal_and_a_nan():
    np.testing.assert_array_equal(decode_e8m0(ALL_CODES), [*(2.0 ** np.arange(-127, 128)), np.nan])


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2"])
def test_fnuz_conversion_keeps_every_finite_value(name):
    values, twin = ELEMENTS[name].decode(ALL_CODES), ELEMENTS[f"{name}fnuz".replace("fnfn", "fn")]
    codes, factor = to_fnuz(ALL_CODES, name)
    np.testing.assert_array_equal(twin.decode(codes) * factor, np.where(np.isfinite(values), values, np.nan))
    back, factor = from_fnuz(codes, name)
    np.testing.assert_array_equal(ELEMENTS[name].decode(back) * factor, twin.decode(codes))
    with pytest.raises(ValueError, match="quantize again"):
        from_fnuz(np.uint8([0x7F]), name)


@pytest.mark.parametrize(
    ("element", "rounding", "rounds_up"),
    [
        ("e2m1", "floor", lambda m: m < 0), ("e2m1", "ceil", lambda m: m > 1), ("e2m1", "rceil", lambda m: m > 1.5),
        ("e2m1", "even", lambda m: m >= 1.75), ("e4m3fn", "rceil", lambda m: m > 1.75),
        ("e4m3fn", "even", lambda m: m >= 1.9375), ("e5m2", "even", lambda m: m >= 1.875),
    ],
)  # fmt: skip
def test_mx_rules_at_every_threshold(element, rounding, rounds_up):
    maxima = EVERY_BF16[128:0x7F80]
    maxima = np.concatenate([maxima, np.nextafter(maxima, np.inf), np.nextafter(maxima[1:], 0)])
    mantissa, exponent = np.frexp(maxima)
    largest_exponent = {"e2m1": 2, "e4m3fn": 8, "e5m2": 15}[element]
    expected = np.clip(exponent - 1 + rounds_up(2 * mantissa) - largest_exponent + 127, 0, 254)
    np.testing.assert_array_equal(mx_scale(maxima, ELEMENTS[element], rounding), expected)
    assert mx_scale(np.float32([0, 1e-45, np.inf, np.nan]), ELEMENTS[element], rounding).tolist() == [0, 0, 255, 255]


def test_float32_scale_has_a_floor_and_marks_special_groups():
    scale = float_scale(np.float32([0, 1e-44, 896, np.inf, np.nan]), ELEMENTS["e4m3fn"].largest, "float32")
    np.testing.assert_array_equal(scale, np.float32([1, 2.0**-126, 2, np.nan, np.nan]))


@pytest.mark.parametrize("scale_type", ["e4m3fn", "e5m2", "float16", "bfloat16"])
def test_a_narrow_scale_is_the_least_that_is_not_smaller(scale_type):
    maxima = EVERY_BF16[1:0x7F80]
    stored = float_scale(maxima, ELEMENTS["int4"].largest, scale_type)
    below = (stored.view(f"u{stored.itemsize}") - 1).view(stored.dtype)
    wanted = np.clip(maxima / np.float32(7), 2.0**-126, float(ml_dtypes.finfo(stored.dtype).max))
    assert (decode_scale(stored, scale_type) >= wanted).all()
    assert (decode_scale(below, scale_type) < wanted).all()


def test_every_format_is_read_back_from_its_name():
    built = Format(element="int4", scale="e4m3fn", block=(1, 128))
    assert all(Format.of(format.name) == format for format in (*FORMATS.values(), built))
    assert Format(element="e2m1", scale="e8m0", block=[1, 32]) == FORMATS["mxfp4"] == "mxfp4"
    assert len({*FORMATS.values(), built}) == 14


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"element": "e4m3fnuz"}, "from_fnuz"), ({"scale": "int8"}, "float32"), ({"block": (1, 24)}, "multiple of 16"),
        ({"block": (0, 32)}, "block is"), ({"block": (None, 32)}, "block is"), ({"block": 32}, "block is"),
        ({"element": "int8", "scale": "e8m0"}, "float scale"),
    ],
)  # fmt: skip
def test_a_bad_format_says_what_would_work(fields, message):
    with pytest.raises(ValueError, match=message):
        Format(**{"element": "e4m3fn", "scale": "float32", "block": (1, 32)} | fields)
