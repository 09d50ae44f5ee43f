"""What the notebooks use to keep their cells short. `python -m dlviz.lessons` copies them out."""

from ..bench.photos import find_photos, photo_folder
from ..bench.remote import PhotoServer, RemotePhotos
from . import check, gallery
from .pictures import live, plot_images, plot_moves, plot_scores
from .processes import prepare, torchrun

__all__ = [
    "PhotoServer",
    "RemotePhotos",
    "check",
    "find_photos",
    "gallery",
    "live",
    "photo_folder",
    "plot_images",
    "plot_moves",
    "plot_scores",
    "prepare",
    "torchrun",
]
