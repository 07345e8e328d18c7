"""Moving an MLP's gate into the epilogue of the GEMM before it. That reorders the weight, so it precedes loading."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, Tracer

from . import vllm_internals
from .methods import NarrowgemmLinear


class _LayerTracer(Tracer):
    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return vllm_internals.is_primitive(module) or super().is_leaf_module(module, name)


def _traced(holder: torch.nn.Module) -> Graph | None:
    try:
        return _LayerTracer().trace(holder)
    except Exception:  # a model's code may do anything that a proxy cannot, and then it stays as it is
        return None


def _only_call(graph: Graph, target: Any) -> Node | None:
    calls = graph.find_nodes(op="call_module", target=target)
    return calls[0] if len(calls) == 1 else None


def _only_reader(node: Node | None) -> Node | None:
    """Of a layer's output, which may come in a pair with an unused bias."""
    readers = [user for user in node.users if user.users or user.target is not operator.getitem] if node else []
    if len(readers) != 1:
        return None
    (reader,) = readers
    return _only_reader(reader) if reader.target is operator.getitem and reader.args[1] == 0 else reader


def _fuse(mlp: torch.nn.Module, name: str, method: NarrowgemmLinear) -> None:
    holder = torch.nn.Sequential(mlp)  # a tracer would skip a root's own `forward`, which vLLM may have rewritten
    graph = _traced(holder)
    reader = graph and _only_reader(_only_call(graph, f"0.{name}"))
    if graph and reader and reader is _only_call(graph, reader.target):
        if gate := vllm_internals.gate_applied_by(holder.get_submodule(str(reader.target))):
            method.apply_in_epilogue(gate)
            holder.set_submodule(str(reader.target), torch.nn.Identity())


def _has_gate(module: torch.nn.Module) -> bool:
    """Tracing runs a `forward`, which could keep a proxy in a cache. So attention's is never tried."""
    return any(map(vllm_internals.gate_applied_by, module.modules()))


def fuse_gates(model: torch.nn.Module) -> None:
    """Wherever a module's `forward` gives a layer's output to a gate and to nothing else."""
    for module in list(model.modules()):
        for name, layer in list(module.named_children()):
            method = getattr(layer, "quant_method", None)
            if isinstance(method, NarrowgemmLinear) and method.may_gate and _has_gate(module):
                _fuse(module, name, method)
