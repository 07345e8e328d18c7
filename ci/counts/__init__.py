"""Static counts of AMD assembly. They are counted, never timed."""

from .assembly import Counts, count

__all__ = ["Counts", "count"]
