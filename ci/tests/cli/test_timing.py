import gc

import pytest

from narrowgemm._bench.timing import ColdTimer


def test_no_garbage_is_collected_during_a_capture_even_if_it_fails(gpu):
    collecting = []

    def call():
        collecting.append(gc.isenabled())
        if len(collecting) == 3:
            raise RuntimeError("a fault")

    with pytest.raises(RuntimeError, match="a fault"):
        ColdTimer().enter("ours", [call] * 3)
    assert collecting == [True, False, False]
    assert gc.isenabled()
