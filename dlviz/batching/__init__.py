"""A whole batch of indices in one call to the dataset."""

from .dataset import BatchIndexed

__all__ = ["BatchIndexed"]
