import pytest

from gates import static
from gates.subjects import GateError, subjects
from narrowgemm_triton import toolchain


@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
def test_every_kernel_compiles_no_worse_than_its_baseline(arch):
    complaints = []
    for subject in static.compiled_subjects(arch):
        try:
            static.judge(subject, arch, static.measure(subject, arch))
        except GateError as error:
            complaints.append(str(error))
    assert not complaints, "\n".join(complaints)


@pytest.fixture
def gemm():
    return next(subject for subject in subjects("gfx950") if subject.kernel.name == "gluon.gfx950.a8w8")


@pytest.mark.parametrize(
    "name", ["spills", "scalar_spills", "vgprs", "lds_bytes", "other_per_mflop", "full_drains", "matrix_opcodes"]
)
def test_any_figure_that_grows_fails(gemm, name):
    figures = static.measure(gemm, "gfx950")
    figures[name] += ["v_mfma_f32_16x16x32_fp8_fp8"] if name == "matrix_opcodes" else 1
    with pytest.raises(GateError, match=f"{name} went from"):
        static.judge(gemm, "gfx950", figures)


def test_a_compiler_with_no_baseline_fails(gemm, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.99.0")
    with pytest.raises(GateError, match=r"gfx950-triton-3\.99\.0\.json has no baseline"):
        static.judge(gemm, "gfx950", {})


def test_a_kernel_that_declines_for_its_compiler_fails(monkeypatch, request):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    toolchain.triton_rejects.cache_clear()
    request.addfinalizer(toolchain.triton_rejects.cache_clear)
    with pytest.raises(GateError, match=r"gluon\.gfx950\.\w+ declines for its compiler"):
        subjects("gfx950")
