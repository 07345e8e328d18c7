import tracemalloc

import numpy as np
import pytest

from narrowgemm_formats import ELEMENTS, FORMATS, Format, decode_scale
from narrowgemm_reference import Quantized, dequantize, quantize

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("name", [*FORMATS, "int4:e4m3fn:3x48"])
def test_each_block_is_quantized_as_it_would_be_alone(name):
    format = Format.of(name)
    x = (RANDOM.standard_normal((2, 131, 294)) * RANDOM.uniform(0.1, 9, (2, 131, 1))).astype(np.float32)
    q = quantize(x, format, global_scale=np.float32([2**-6]) if format.global_scale else None)
    values, element = dequantize(q), ELEMENTS[format.element]
    scales = decode_scale(q.scale, format.scale) * (q.global_scale if format.global_scale else 1)
    rows, columns = format.block[0], format.block[1] or x.shape[-1]
    for index in np.ndindex(scales.shape):
        block = (
            ...
            if rows is None
            else (index[0], *(slice(i * s, (i + 1) * s) for i, s in zip(index[1:], (rows, columns), strict=True)))
        )
        if format.scale == "float32":
            assert scales[index] == np.abs(x[block]).max() / np.float32(element.largest)
        np.testing.assert_array_equal(
            values[block], element.decode(element.encode(x[block] / scales[index])) * scales[index]
        )


def test_mxfp4_ties_go_to_even_with_the_first_element_in_the_low_nibble():
    q = quantize(np.float32([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, *[0] * 24]]), "mxfp4")
    assert (q.scale.tolist(), q.data.tobytes().hex()) == ([[127]], "07224466" + "00" * 12)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_value_gives_a_nan_scale_and_zero_bytes_to_its_group_alone(name, special):
    x = np.full((130, 256), -1, np.float32)
    x[0, 5] = special
    q, (rows, columns) = quantize(x, name), FORMATS[name].block
    spoiled = np.zeros(x.shape, bool)
    spoiled[:rows, :columns] = True
    np.testing.assert_allclose(dequantize(q), np.where(spoiled, np.nan, -1), rtol=1e-6)
    assert not q.data[spoiled[:, :: q.format.per_byte]].any()


@pytest.mark.parametrize(("name", "scale"), [("fp8_row", 1), ("int4_group128", 1), ("mxfp4", 0), ("mxfp8", 0)])
def test_an_all_zero_group(name, scale):
    q = quantize(np.zeros((1, 32), np.float32), name)
    assert (q.scale.item(), q.data.any()) == (scale, False)


@pytest.mark.parametrize(
    ("name", "codes"), [("fp8_tensor", "7efe7f80"), ("bf8_tensor", "7bfb7f80"), ("int8_tensor", "7f810000")]
)
def test_a_static_scale_saturates_infinity_and_marks_nan(name, codes):
    assert (
        quantize(np.float32([np.inf, -np.inf, np.nan, -0.0]), name, scale=np.float32([2])).data.tobytes().hex() == codes
    )


@pytest.mark.parametrize("name", ["mxfp4", "fp8_row", "fp8_block128", "int8_tensor"])
def test_memory_stays_below_the_inputs_size(name):
    x = RANDOM.standard_normal((2048, 2048), np.float32)
    tracemalloc.start()
    quantize(x, name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes


def test_parts_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"takes \[4, 2\]"):
        Quantized(np.zeros((4, 32), np.uint8), np.zeros((2, 4), np.uint8), "mxfp4")
    with pytest.raises(TypeError, match="takes float32"):
        Quantized(np.zeros((4, 32), np.uint8), np.zeros((4, 1)), "fp8_row")
    with pytest.raises(ValueError, match="even K"):
        quantize(np.zeros((4, 33), np.float32), "mxfp4")


def test_a_zero_point_spreads_the_range_and_zero_over_all_codes():
    x = np.float32([[-1, 6.5, *[0] * 14], [3, 30, *[7] * 14], [-15, -2, *[-1] * 14], [np.nan, *[1] * 15]])
    q = quantize(x, "int4:float32:1x16:zero_point")
    np.testing.assert_array_equal(q.scale[:, 0], [0.5, 2, 1, np.nan])
    assert q.zero_point[:, 0].tolist() == [-6, -8, 7, 0]
    assert dequantize(q)[:3, :3].tolist() == [[-1, 6.5, 0], [4, 30, 8], [-15, -2, -1]]
    assert (q.data[0, 0], q.data[3].any()) == (0x78, False)
    with pytest.raises(ValueError, match="leave it out"):
        quantize(x, q.format, scale=q.scale)


def test_nvfp4_takes_the_nearest_scale_under_each_matrixs_global_one():
    x = np.zeros((3, 1, 64), np.float32)
    x[0, 0, ::16], x[1, 0, :17:16] = (2688, 6.3, 1e-9, 0), (np.inf, 1344)
    q = quantize(x, "nvfp4")
    assert q.global_scale.tolist() == [[[1]], [[0.5]], [[1]]]
    np.testing.assert_array_equal(q.scale[:2, 0].astype(float), [[448, 1, 2**-9, 1], [np.nan, 448, 1, 1]])
    assert dequantize(q)[:2, 0, 16].tolist() == [6, 1344]
