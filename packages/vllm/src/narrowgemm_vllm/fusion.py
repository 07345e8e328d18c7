"""A pass over vLLM's compiled graphs, which moves a residual sum and its RMS norm into the next layer's quantizer."""

import operator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from narrowgemm._dispatch.torch_internals import auto_functionalized
from narrowgemm._ops.linear import FULL_LINEAR, LINEAR, NORMED_FULL_LINEAR, NORMED_LINEAR

from .vllm_internals import ADD_AND_NORM, NORM, GraphPass

_ATEN = torch.ops.aten
_VIEWS = (_ATEN.reshape.default, _ATEN.view.default, _ATEN.unsqueeze.default, _ATEN.squeeze.dim, _ATEN.select.int)
_WITH_NORM = {LINEAR.op: NORMED_LINEAR.op, FULL_LINEAR.op: NORMED_FULL_LINEAR.op}


class _Match(NamedTuple):
    """A norm of the sum of two `terms`. `totals` are the nodes that hold that sum, and `views` lead on to a layer."""

    norm: Node
    terms: tuple[Any, ...]
    totals: list[Node]
    views: list[Node]


def _value(node: Node) -> Any:
    return node.meta["val"]


def _arguments(node: Any) -> dict[str, Any]:
    names = [argument.name for argument in node.target._schema.arguments]
    return dict.fromkeys(names) | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _keeps_rows(node: Any) -> bool:
    """Whether it is a view of the same rows in the same order."""
    if node.target not in _VIEWS:
        return False
    before, after = _value(node.args[0]), _value(node)
    return statically_known_true(before.numel() == after.numel()) and before.shape[-1:] == after.shape[-1:]


def _match(x: Any) -> _Match | None:
    """vLLM's own models add and normalize in one op, and those that it takes from transformers in two."""
    views: list[Node] = []
    while _keeps_rows(x) and len(x.users) == 1:
        x, views = x.args[0], [x, *views]
    if len(x.users) > 1:
        return None
    if x.target is NORM and (total := x.args[0]).target is _ATEN.add.Tensor and not total.kwargs:
        return _Match(x, total.args, [total], views)
    if x.target is operator.getitem and x.args[1] == 0 and (norm := x.args[0]).target is ADD_AND_NORM:
        totals = [user for user in norm.users if user is not x]
        return _Match(norm, norm.args[:2], totals, views) if all(each.args[1] == 1 for each in totals) else None
    return None


def _is_read_after(node: Node, layer: Node) -> bool:
    """A view reads nothing, so it may come earlier."""
    return node > layer or (node.target in _VIEWS and all(_is_read_after(user, layer) for user in node.users))


def _fits(match: _Match, layer: Node) -> bool:
    """Whether the tensors are as the quantizer was compiled for, and nothing needs the sum before the layer."""
    norm = _arguments(match.norm)
    nodes = (*match.terms, norm["weight"])
    if norm["variance_size"] is not None or not all(isinstance(node, Node) for node in nodes) or len(set(nodes)) < 3:
        return False
    first, second, weight = values = [_value(node) for node in nodes]
    if not all(isinstance(each, torch.Tensor) and each.is_contiguous() for each in values):
        return False
    if not (first.dtype == second.dtype == weight.dtype and weight.ndim == 1):
        return False
    same_shape = first.ndim == second.ndim and all(
        map(statically_known_true, map(operator.eq, first.shape, second.shape))
    )
    readers = [user for total in match.totals for user in total.users if user is not match.norm]
    return same_shape and all(_is_read_after(reader, layer) for reader in readers)


def _fuse(graph: Graph, layer: Node, match: _Match) -> None:
    """The sum overwrites the later term, as a rule a layer's output. Inductor copies that if it is still needed."""
    (x, overwritten), norm = sorted(match.terms), _arguments(match.norm)
    with graph.inserting_before(layer):
        for view in match.views:
            viewed, x = _value(x), graph.call_function(view.target, (x, *view.args[1:]))  # type: ignore[arg-type]
            x.meta["val"] = viewed.view(_value(view).shape)
        more = {"a": x, "norm_weight": norm["weight"], "residual": overwritten, "eps": norm["epsilon"]}
        fused = graph.call_function(auto_functionalized, (_WITH_NORM[layer.target],), _arguments(layer) | more)
        out, total = (graph.call_function(operator.getitem, (fused, index)) for index in (0, 1))
    fused.meta["val"] = out.meta["val"], total.meta["val"] = _value(layer), torch.empty_like(_value(overwritten))
    layer.replace_all_uses_with(out)
    graph.erase_node(layer)
    for old in match.totals:
        old.replace_all_uses_with(total, lambda user: user is not match.norm)


class NormFusion(GraphPass):  # type: ignore[misc]
    """A batch-invariant layer is left alone, because a quantizer's order of summing depends on the number of tokens."""

    def __call__(self, graph: Graph) -> None:
        for layer in [node for node in graph.nodes if auto_functionalized and node.target in _WITH_NORM]:
            arguments = _arguments(layer)
            match = arguments["activations"] and not arguments.get("batch_invariant") and _match(arguments["a"])
            if match and _fits(match, layer):
                _fuse(graph, layer, match)

    def uuid(self) -> str:
        """vLLM's key for the graphs that it has compiled."""
        return str(self.hash_source(Path(__file__).read_text()))
