import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from narrowgemm_formats import FORMATS, INT4_PACKINGS, LAYOUTS, TILINGS

seeded = settings(derandomize=True, deadline=None, max_examples=40)
sizes = st.integers(0, 70)
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("name", INT4_PACKINGS)
@seeded
@given(sizes, sizes)
def test_every_packing_has_an_exact_inverse(name, n, k):
    packing, values = INT4_PACKINGS[name], RANDOM.integers(-8, 8, (n, k), np.int8)
    words = packing.pack(values)
    assert words.shape == packing.stored_shape((n, k))
    np.testing.assert_array_equal(packing.unpack(words, (n, k)), values)


def test_plain_and_composable_kernel_nibble_orders():
    values = np.int8([[-8, -1, 0, 1, 2, 3, 4, 7]])
    packed = {name: INT4_PACKINGS[name].pack(values).tobytes().hex() for name in INT4_PACKINGS}
    assert packed["plain"] == "f8103274"
    assert packed["ck_host_signed"] == "8f012347"
    assert packed["ck_host"] == "0789abcf"
    assert packed["ck_device"] == "80ca97fb"


def test_packing_refuses_what_it_would_corrupt():
    with pytest.raises(ValueError, match="-8 to 7"):
        INT4_PACKINGS["awq"].pack(np.int8([[8]]))
    with pytest.raises(ValueError, match=r"stored as int32 \[2, 16\]"):
        INT4_PACKINGS["gptq"].unpack(np.zeros((16, 2), np.int32), (16, 16))


@pytest.mark.parametrize("name", TILINGS)
@seeded
@given(st.lists(st.integers(1, 3), max_size=2), sizes, sizes)
def test_every_tiling_has_an_exact_inverse_and_writes_its_padding(name, leading, rows, columns):
    tiling, array = TILINGS[name], RANDOM.integers(128, 256, (*leading, rows, columns), np.uint8)
    shuffled = tiling.shuffle(array)
    assert (shuffled == tiling.fill).sum() == shuffled.size - array.size
    np.testing.assert_array_equal(tiling.unshuffle(shuffled, array.shape), array)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_has_an_exact_inverse(name):
    layout, format, shape = LAYOUTS[name], FORMATS["mxfp4"], (2, 37, 330)
    parts = [RANDOM.integers(0, 256, size, np.uint8) for size in (format.data_shape(shape), format.scale_shape(shape))]
    packed = layout.pack(*parts, format, shape)
    assert packed[0].shape == layout.stored_shapes(format, shape)[0]
    for restored, part in zip(layout.unpack(*packed, format, shape), parts, strict=True):
        np.testing.assert_array_equal(restored, part)
