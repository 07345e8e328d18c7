"""Hopper GEMMs.

    records, formats     which kernels there are, and which problems each takes
    traits               what a pair of formats asks of a kernel
    weight_layouts       prepared 4-bit weights
    gate_layouts         any of them with its rows ordered for a gate
    configs, tiles       the tiles and work splits to choose from
    heuristics, cost     the choice among them
    grouped              the tiles and the choice for a grouped GEMM
    plan, operands       a problem and a config as launches
    kernels/             the device code: `decode` for few tokens and `prefill` for many
    ptx/                 the primitives beneath it

Only `plan`, `operands` and the two folders import Triton.
"""
