"""One block of diffusers' Wan transformer, with random weights, quantized and checked.

PYTHONPATH=ci python -m benchmarks.models_wan            # Wan2.2 A14B's sizes at 32760 tokens, on the GPU
PYTHONPATH=ci python -m benchmarks.models_wan --small    # on the CPU
"""

import argparse
import copy
import time

import torch
from diffusers import WanTransformer3DModel

import narrowgemm as ng

from .models_checks import check_on_device, checking, relative_error, stored_bytes
from .models_speed import WAN_PLANS

SMALL = {"num_attention_heads": 2, "attention_head_dim": 128, "ffn_dim": 512, "text_dim": 64, "freq_dim": 32}


def wan(small, device="cpu", blocks=1):
    """The model and its inputs. The class's defaults are A14B's; 81 frames of 832 x 480 are 21 of 104 x 60 latents."""
    latents, text = ((3, 6, 10), 12) if small else ((21, 60, 104), 512)
    with torch.device(device):
        model = WanTransformer3DModel(num_layers=blocks, **(SMALL if small else {})).bfloat16().eval()
        video = torch.randn(1, model.config.in_channels, *latents, dtype=torch.bfloat16)
        return model, (video, torch.tensor([500]), torch.randn(1, text, model.config.text_dim, dtype=torch.bfloat16))


def block_arguments(model, inputs):
    """What the model passes to its first block."""
    seen = []
    with model.blocks[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments)):
        model(*inputs)
    return seen[0]


def _cost(block, arguments):
    """Milliseconds, and the most memory that the weights and one call's intermediates take."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    for _ in range(3):
        block(*arguments)
    torch.cuda.synchronize()
    milliseconds, peak = (time.perf_counter() - start) / 3e-3, torch.cuda.max_memory_allocated() - before
    return f"{milliseconds:.0f} ms with attention, peak {(peak + stored_bytes(block)) / 1e6:.0f} MB"


def main(small, plans, timed):
    model, inputs = wan(small, "cpu" if small else "cuda")
    block, arguments = model.blocks[0], block_arguments(model, inputs)
    update = block(*arguments).float() - arguments[0]
    cost = (lambda module: f"; {_cost(module, arguments)}") if timed and not small else (lambda module: "")
    print(f"bf16, {arguments[0].shape[1]} tokens: weights {stored_bytes(block) / 1e6:.1f} MB{cost(block)}")
    for name in plans:
        ours = ng.quantize_model(copy.deepcopy(block), WAN_PLANS[name])
        with checking(ours, check_on_device) as findings:
            error = relative_error(ours(*arguments).float() - arguments[0], update)
        print(
            f"{name}: {findings}; the block's update differs from bf16's by {error:.1%}; "
            f"weights {stored_bytes(ours) / 1e6:.1f} MB{cost(ours)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--plans", nargs="+", choices=WAN_PLANS, default=list(WAN_PLANS))
    parser.add_argument("--untimed", action="store_true", help="for a GPU that is shared")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        main(options.small, options.plans, not options.untimed)
