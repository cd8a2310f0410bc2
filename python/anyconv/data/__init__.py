"""Labelled images on disk, which `fit` and `evaluate` take as `x` and batch themselves."""

from .cifar import CIFAR
from .folder import ImageFolder
from .idx import MNIST

__all__ = ["CIFAR", "MNIST", "ImageFolder"]
