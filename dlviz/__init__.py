"""See why PyTorch data loading is slow or wrong, and fix it with one changed line.

The names in `__all__` are the public interface. Submodules are internal.
"""

from typing import TYPE_CHECKING, Any

from .batching import BatchIndexed
from .diagnosis.diagnose import diagnose
from .events import stage
from .loader.loader import UnorderedLoader
from .samplers.subset import DistributedSubsetSampler
from .samplers.weighted import DistributedWeightedSampler
from .samplers.wrapper import DistributedSamplerWrapper
from .simulation.simulation import simulate
from .timeline.record import Timeline
from .tracing.trace import profile, trace

if TYPE_CHECKING:
    from .viz import animate, explore, gantt, plot_shards

__all__ = [
    "BatchIndexed",
    "DistributedSamplerWrapper",
    "DistributedSubsetSampler",
    "DistributedWeightedSampler",
    "Timeline",
    "UnorderedLoader",
    "animate",
    "diagnose",
    "explore",
    "gantt",
    "plot_shards",
    "profile",
    "simulate",
    "stage",
    "trace",
]


def __getattr__(name: str) -> Any:
    if name in __all__:  # a picture, which needs matplotlib
        from . import viz

        return getattr(viz, name)
    raise AttributeError(f"module 'dlviz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
