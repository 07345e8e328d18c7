"""The short path of a repeated eager GEMM, with the reference standing in for a card's launches."""

from dataclasses import dataclass

import pytest
import torch

import narrowgemm as ng
from narrowgemm._bench.store import forget_choices
from narrowgemm._dispatch import memory
from narrowgemm.backend import Plan, journal, kernels


@dataclass
class StandIn:
    """A kernel sees only addresses, so it reads the memory there as it did on its first call."""

    launch: object
    replays: list
    first: dict = None

    def __call__(self, tensors):
        self.first = tensors
        self.launch(tensors)

    def at(self, device, stream, addresses):
        def view(like, address):
            storage = torch._C._construct_storage_from_data_pointer(address, like.device, 1 << 20)
            return like.new_empty(0).set_(storage, 0, like.shape, like.stride())

        def run():
            self.replays.append(addresses)
            self.launch({name: view(like, addresses[name]) for name, like in self.first.items()})

        return run


@pytest.fixture
def replays(monkeypatch):
    kernel, replays = next(kernel for kernel in kernels() if kernel.name == "reference.gemm"), []
    plan = kernel.plan
    monkeypatch.setattr(kernel, "plan", lambda *given: Plan((StandIn(*plan(*given).launches, replays),), {"spare": 8}))
    monkeypatch.setattr(memory, "_on_current_card", lambda shape, _, dtype: torch.empty(shape, dtype=dtype))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    forget_choices()
    yield replays
    forget_choices()


def whole_path(a, w, **options):
    y = ng.gemm(a, w, **options)
    return y, ng.gemm(a, w, out=torch.empty_like(y), **options)


def operands(format="fp8_row"):
    return ng.quantize(torch.randn(6, 64), format), ng.quantize(torch.randn(10, 64), "mxfp4")


def test_a_like_call_is_replayed_on_its_own_tensors(replays):
    calls = [(*operands(), torch.randn(10)) for _ in range(3)]
    for a, w, bias in calls:
        with journal() as ran:
            assert torch.equal(*whole_path(a, w, bias=bias))
        assert len(ran) == 2
    assert [addresses["bias"] for addresses in replays] == [bias.data_ptr() for *_, bias in calls[1:]]


@pytest.mark.parametrize(
    "change",
    [
        lambda x, w: (x.T.contiguous().T, w, {}),
        lambda x, w: (torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x), w, {}),
        lambda x, w: (x.half(), w, {}),
        lambda x, w: (x, ng.quantize(ng.dequantize(w), "int8_row"), {}),
        lambda x, w: (x, ng.QTensor.from_parts(w.data, w.scale.repeat(1, 2)[:, 1:], w.format), {}),
        lambda x, w: (x, w, {"activation": "relu"}),
        lambda x, w: (x, w, {"bias": torch.ones(10)}),
        lambda x, w: (x, w, {"out_dtype": torch.float16}),
    ],
    ids=["strides", "alignment", "type", "format", "scale strides", "activation", "bias", "output"],
)
def test_a_call_that_differs_takes_the_whole_path(replays, change):
    x, w = torch.randn(6, 64), ng.quantize(torch.randn(10, 64), "fp8_row")
    ng.gemm(x, w)
    x, w, options = change(x, w)
    assert torch.equal(*whole_path(x, w, **options))
    assert replays == []
    assert torch.equal(*whole_path(x, w, **options))
    assert len(replays) == 1


def test_a_weight_reshaped_in_place_is_checked_again(replays):
    a, w = operands()
    ng.gemm(a, w)
    w.data.t_()
    with pytest.raises(ValueError, match="same K"):
        ng.gemm(a, w)


@pytest.mark.parametrize("options", [{"activation": ["relu"]}, {"bias": 1.0}])
def test_bad_arguments_keep_their_errors(replays, options):
    a, w = operands()
    ng.gemm(a, w, bias=torch.ones(10))
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ng.gemm(a, w, **options)
