"""The back end that this package registers. Importing it does not import Triton."""

from narrowgemm.backend import Backend

from .gemm.record import GeneralGemm
from .moe.records import Combine, Route
from .quantize.records import GeneralQuantizer, GroupQuantizer, RowQuantizer

BACKEND = Backend((GeneralGemm(), GroupQuantizer(), RowQuantizer(), GeneralQuantizer(), Route(), Combine()))
