import pytest

from narrowgemm_emulator._isa.decode import decode


@pytest.fixture(params=["gfx950", "gfx1250"])
def target(request):
    return request.param


@pytest.fixture
def fresh_decoding():
    """For tests that change a table which decoded kernels have already read."""
    yield decode.cache_clear
    decode.cache_clear()
