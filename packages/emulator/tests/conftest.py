import re

import numpy as np
import pytest

from narrowgemm_emulator import run_assembly
from narrowgemm_emulator._isa.decode import decode

# Snippets are written for gfx1250, and respelled for gfx950.
_RESPELLINGS = [
    (r"s_wait_(?:load|store)cnt (\d+)", r"s_waitcnt vmcnt(\1)"),
    (r"s_wait_(?:ds|km)cnt (\d+)", r"s_waitcnt lgkmcnt(\1)"),
    (r"s_barrier_signal -1\s+s_barrier_wait -1", "s_barrier"),
    (r"((?:s|global|buffer|scratch)_(?:load|store))_b(\d\d+)", lambda m: f"{m[1]}_dwordx{int(m[2]) // 32}"),
    ("dwordx1 ", "dword "),
    ("ds_load", "ds_read"),
    ("ds_store", "ds_write"),
    ("_nc_", "_"),
    ("ttmp9", "s2"),
    ("vcc_lo", "vcc"),
    ("null offen", "0 offen"),
]
_PROLOGUE = """
    s_load_b128 s[8:11], s[0:1], 0
    s_mov_b32 s12, ttmp9
    v_lshlrev_b32 v1, 2, v0
    v_readfirstlane_b32 s13, v0
    s_wait_kmcnt 0
"""


@pytest.fixture(params=["gfx950", "gfx1250"])
def target(request):
    return request.param


@pytest.fixture
def execute(target):
    """Runs a snippet with x in s[8:9], y in s[10:11], the workgroup in s12, the wave's first thread in s13, the
    thread in v0 and four times that in v1. It has 128 threads and 1 KiB of LDS unless told otherwise."""

    def run(body, x=None, y=None, **options):
        text = f"{_PROLOGUE}{body}\ns_endpgm"
        for pattern, respelling in _RESPELLINGS if target == "gfx950" else ():
            text = re.sub(pattern, respelling, text)
        x = np.arange(128, dtype=np.int32) if x is None else x
        return run_assembly(target, text, {"x": x, "y": y}, **{"block": 128, "lds_bytes": 1024} | options)

    return run


@pytest.fixture
def fresh_decoding():
    """For tests that change a table which decoded kernels have already read."""
    yield decode.cache_clear
    decode.cache_clear()
