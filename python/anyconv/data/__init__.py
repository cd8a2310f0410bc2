"""Data sets of labelled images on disk, which `fit` and `evaluate` take as `x` and batch themselves.

Start at `dataset.py`, which preprocesses and augments. `folder.py`, `segmentation.py`, `idx.py` and `cifar.py` are the
data sets. `images.py` decodes a file, and `loader.py` has workers do all that ahead of the step.
"""

from .cifar import CIFAR
from .folder import ImageFolder
from .idx import MNIST
from .segmentation import SegmentationFolder

__all__ = ["CIFAR", "MNIST", "ImageFolder", "SegmentationFolder"]
