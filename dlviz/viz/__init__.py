"""Pictures. The widgets need the notebook extra, and look for it only when they are made."""

from .charts import gantt
from .shards import plot_shards
from .widgets import animate, explore

__all__ = ["animate", "explore", "gantt", "plot_shards"]
