"""Well-known networks, with torchvision's structure, `state_dict` keys and initial distributions."""

from .lenet import lenet5
from .mobilenet import mobilenet_v2
from .resnet import resnet18, resnet50
from .vgg import vgg16

__all__ = ["lenet5", "mobilenet_v2", "resnet18", "resnet50", "vgg16"]
