"""What the notebooks use to keep their cells short. `python -m dlviz.lessons` copies them out."""

from ..bench.photos import find_photos, open_photo, photo_folder
from ..bench.remote import PhotoServer, RemotePhotos
from . import check, gallery
from .pictures import live, plot_images, plot_moves, plot_scores
from .processes import prepare, torchrun
from .queues import check_queue

__all__ = [
    "PhotoServer",
    "RemotePhotos",
    "check",
    "check_queue",
    "find_photos",
    "gallery",
    "live",
    "open_photo",
    "photo_folder",
    "plot_images",
    "plot_moves",
    "plot_scores",
    "prepare",
    "torchrun",
]
