"""Files and calibration on a card, against the CPU."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

import narrowgemm as ng
from harness import on
from harness.models import checking
from narrowgemm._cli import main

pytestmark = [on("sm90"), pytest.mark.usefixtures("machine")]
PLAN = {"0": ["fp8_row", "mxfp4"], "2": [None, "int4_group128"]}


def network():
    return torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.SiLU(), torch.nn.Linear(256, 192)).bfloat16()


def stored(path):
    tensors = torch.utils._pytree.tree_leaves(dict(sorted(ng.load(path).items())))
    return [tensor.view(torch.uint8).tolist() for tensor in tensors]


def test_files_have_the_same_bytes_from_either_device_and_open_on_the_card(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = network(), torch.randn(16, 256, dtype=torch.bfloat16, device="cuda")
    save_file(model.state_dict(), "float.safetensors")
    (tmp_path / "plan.json").write_text(json.dumps(PLAN))
    for device in ("cpu", "cuda"):
        assert main(["convert", "float.safetensors", device, "--plan=plan.json", f"--device={device}"]) == 0
        ng.save(ng.quantize_model(copy.deepcopy(model).to(device), PLAN).state_dict(), f"{device}.safetensors")
    loaded = ng.load_model(network().to("cuda"), "cpu")
    with checking(loaded) as findings:
        y = loaded(x)
    assert torch.equal(y, ng.load_model(network(), "cuda.safetensors").to("cuda")(x))
    assert findings.kernels == ["gluon.sm90.fp8_mxfp4", "gluon.sm90.a16_int4"]
    assert stored("cpu") == stored("cuda")
    assert stored("cpu.safetensors") == stored("cuda.safetensors")


def test_calibration_finds_the_cpus_scale():
    plan, x = {"0": ng.nn.Scheme("fp8_tensor", "fp8_tensor", input_scale="calibrated")}, torch.randn(16, 256).bfloat16()
    on_cpu, on_card = (
        ng.quantize_model(network().to(rows.device), plan, calibrate=lambda model, rows=rows: model(rows))
        for rows in (x, x.to("cuda"))
    )
    assert float(on_card[0].input_scale) == float(on_cpu[0].input_scale) == float(x.float().abs().max() / 448)
