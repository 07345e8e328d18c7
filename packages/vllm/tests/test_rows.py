"""Fusing weights and reading other quantizers' parameters change no value. These need no vLLM."""

from types import SimpleNamespace

import pytest
import torch

import narrowgemm as ng
from narrowgemm.nn import Scheme
from narrowgemm_formats import INT4_PACKINGS
from narrowgemm_vllm.rows import as_records, from_records, fused, in_blocks, record_size, served_format
from narrowgemm_vllm.sources import Foreign


@pytest.mark.parametrize(
    ("format", "widths", "whole", "served"),
    [
        ("fp8_block128", [256, 128, 64], True, "fp8_block128"),
        ("fp8_block128", [256, 128, 64], False, "fp8_group128"),
        ("fp8_block128", [64, 128], True, "fp8_group128"),
        ("fp8_tensor", [8, 24], True, "fp8_row"),
        ("nvfp4", [8, 24], True, "nvfp4"),
        ("int4:float32:1x32:zero_point", [8, 24], False, "int4:float32:1x32:zero_point"),
    ],
)
def test_fused_parts_keep_their_values(format, widths, whole, served):
    torch.manual_seed(0)
    parts = [ng.quantize(torch.randn(n, 256) * 3**index, format) for index, n in enumerate(widths)]
    assert served_format(ng.Format.of(format), widths, whole) == served
    weight = in_blocks(fused(parts), ng.Format.of(served))
    assert weight.format == served
    assert torch.equal(ng.dequantize(weight), torch.cat([ng.dequantize(part) for part in parts]))


@pytest.mark.parametrize("format", ["fp8_tensor", "mxfp4", "nvfp4", "int4:float16:1x32:zero_point", "fp8_block128"])
def test_a_record_takes_its_scales_wherever_its_row_goes(format):
    q, order = ng.quantize(torch.randn(130, 144) * torch.rand(130, 1), format), torch.randperm(130)
    records = as_records(q)
    assert records.shape == (130, record_size(q.format, 144))
    moved = from_records(records[order], served_format(q.format, [130], False), 144)
    assert torch.equal(ng.dequantize(moved), ng.dequantize(q)[order])


@pytest.mark.parametrize("name", ["compressed_tensors", "gptq", "awq", "quark_reorder", "quark_order"])
def test_stacked_words_are_unpacked(name):
    torch.manual_seed(0)
    packing, format = INT4_PACKINGS[name], ng.Format.of("int4:float32:1x32")
    codes, scales = torch.randint(-8, 8, (3, 16, 64)), torch.rand(3, 16, 2)
    words = torch.stack([torch.from_numpy(packing.pack(matrix.numpy())) for matrix in codes])
    layer = SimpleNamespace(w2_qweight=words, w2_scales=scales.mT if packing.transposed else scales)
    weight = Foreign(Scheme(None, format), None, packing).read(layer, "w2_", [16], format).weight
    assert torch.equal(ng.dequantize(weight), codes * scales.repeat_interleave(32, -1))


@pytest.mark.parametrize("name", ["compressed_tensors", "gptq"])
def test_words_of_eight_bit_codes_are_unpacked(name):
    packing, format = INT4_PACKINGS[name], ng.Format.of("int8_row")
    codes = torch.arange(-128, 128).view(8, 32)
    words, scales = (codes + 128).to(torch.uint8).view(torch.int32), torch.arange(1.0, 9).view(8, 1)
    layer = SimpleNamespace(
        qweight=words.T if packing.transposed else words, scales=scales.T if packing.transposed else scales
    )
    weight = Foreign(Scheme(None, format), None, packing).read(layer, "", [8], format).weight
    assert torch.equal(ng.dequantize(weight), codes * scales)
