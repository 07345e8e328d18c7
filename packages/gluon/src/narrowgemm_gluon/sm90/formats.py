"""The Hopper kernels by the formats that they multiply: one family for each way of reading a weight."""

from dataclasses import dataclass

from narrowgemm.backend import GemmProblem, Operand

from . import weight_layouts as layouts
from .addressing import rows_between_matrices
from .configs import Config, Prefill
from .traits import FP8, K_TILE, Traits, is_folded, traits_of
from .weight_layouts import GROUPED_INT4

_EXACT_IN_FP8 = (*FP8, "int4")
_EXACT_IN_BF16 = (*FP8, "int8", "int4", "e2m1", "bfloat16")
_EXACT_IN_16_BITS = (*_EXACT_IN_BF16, "float16")
_FP8_FOR = {"e5m2": "e5m2", "e2m1": "e5m2"}

_NVFP4_ACTIVATIONS = frozenset({"a_global_scale"})  # the first pass upcasts them to bf16
_NVFP4_WEIGHTS = frozenset({"w_global_scale"})
_INT4_FEATURES = _NVFP4_ACTIVATIONS | {"w_zero_point"}


def _takes_scales(operand: Operand) -> bool:
    format = operand.format
    return format is None or format.block[1] in (None, K_TILE) or is_folded(format) or operand.layout in GROUPED_INT4


@dataclass(frozen=True)
class Family:
    """Multiplies `weights` elements in `layout` by `activations` elements, in wgmma of `bits`-bit operands.

    `features` are those of the formats that it implements, as `Problem.features` names them. One that
    `serves_experts` also has the gate and the grouped schedulers.
    """

    name: str
    bits: int
    activations: tuple[str, ...]
    weights: tuple[str, ...]
    layout: str = "plain"
    features: frozenset[str] = frozenset()
    serves_experts: bool = True

    @property
    def rank(self) -> int:
        return 110 if self.bits == 8 else 100

    def traits(self, problem: GemmProblem) -> Traits:
        element = problem.a.element
        if self.bits == 16:
            return traits_of(problem, "float16" if element == "float16" else "bfloat16")
        return traits_of(problem, "int8" if problem.w.element == "int8" else _FP8_FOR.get(element, "e4m3fn"))

    def rejects(self, problem: GemmProblem) -> str | None:
        w = problem.w
        if problem.a.element not in self.activations or w.element not in self.weights:
            return f"it multiplies {' or '.join(self.activations)} activations by {' or '.join(self.weights)} weights"
        if reason := self._rejects_scales(problem):
            return reason
        packed_scales = self.traits(problem).packed_scales.count
        if rows_between_matrices(w.data) is None or (packed_scales and not (w.scale and w.scale.aligned)):
            return "TMA needs a weight whose rows are contiguous and start on 16-byte boundaries"
        return None

    def _rejects_scales(self, problem: GemmProblem) -> str | None:
        if not (_takes_scales(problem.a) and _takes_scales(problem.w)):
            return "it takes scales for whole rows or groups of 128, MX or NVFP4 blocks, and int4 weights' of 32 or 64"
        traits = self.traits(problem)
        folds_mx_weights = traits.rows.place == "folded" and is_folded(problem.w.format)
        if problem.a.element == "e2m1" and self.bits == 8:
            if problem.a.format != "mxfp4":
                return "its e2m1 activations must be MXFP4"
        elif traits.b_type != "bfloat16" and (is_folded(problem.a.format) or folds_mx_weights):
            return "only bf16 holds these block scales exactly"
        if traits.b_type == "int8" and traits.accumulation != "direct":
            return "its integer accumulator takes no group scales"
        if not problem.out.dtype.is_floating_point and traits.b_type != "int8":
            return "it has no integer accumulator"
        return None

    def accumulator(self, problem: GemmProblem, config: Config) -> str:
        """The key of its error constant in `narrowgemm_reference.ACCUMULATORS`."""
        traits = self.traits(problem)
        if traits.rounds_weights:
            return "hopper_folded"
        if traits.b_type not in FP8:
            return "int32" if traits.b_type == "int8" else "hopper_float32"
        return "hopper_fp8_fast" if isinstance(config, Prefill) and config.tile.loop == "direct" else "hopper_fp8"


FAMILIES = (
    Family("fp8_fp8", 8, _EXACT_IN_FP8, FP8),
    Family("int8_int8", 8, ("int8", "int4"), ("int8",)),
    Family("fp8_mxfp4", 8, _EXACT_IN_FP8, ("e2m1",), layouts.MXFP4_FOR_FP8.name),
    Family("mxfp4_mxfp4", 8, ("e2m1",), ("e2m1",), layouts.MXFP4_FOR_FP8.name, serves_experts=False),
    Family("fp8_int4", 8, _EXACT_IN_FP8, ("int4",), layouts.INT4_FOR_FP8.name),
    Family("fp8_int4_grouped", 8, _EXACT_IN_FP8, ("int4",), layouts.GROUPED_INT4_FOR_FP8.name),
    Family("bf16_mxfp4", 16, _EXACT_IN_BF16, ("e2m1",), layouts.MXFP4_FOR_BF16.name, _NVFP4_ACTIVATIONS),
    Family("fp16_mxfp4", 16, ("float16",), ("e2m1",), layouts.MXFP4_FOR_FP16.name),
    Family(
        "bf16_nvfp4", 16, _EXACT_IN_BF16, ("e2m1",), layouts.NVFP4_FOR_BF16.name, _NVFP4_ACTIVATIONS | _NVFP4_WEIGHTS
    ),
    Family("fp16_nvfp4", 16, ("float16",), ("e2m1",), layouts.NVFP4_FOR_FP16.name, _NVFP4_WEIGHTS),
    Family("a16_int4", 16, _EXACT_IN_16_BITS, ("int4",), layouts.INT4_FOR_16_BITS.name, _INT4_FEATURES),
    Family("a16_int4_grouped", 16, _EXACT_IN_16_BITS, ("int4",), layouts.GROUPED_INT4_FOR_16_BITS.name, _INT4_FEATURES),
    Family("a16_w8", 16, _EXACT_IN_16_BITS, (*FP8, "int8"), features=_NVFP4_ACTIVATIONS),
)
