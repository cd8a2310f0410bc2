"""The model zoo, with the structure and the `state_dict` keys of torchvision, or of timm where its weights need those.

Each family has a file, of which `lenet.py` is the shortest. `hub.py` downloads pretrained weights.
"""

from .convnext import convnext_atto, convnext_tiny
from .efficientnet import efficientnet_b0, mobilenet_v3_large, mobilenet_v3_small
from .lenet import lenet5
from .mobilenet import mobilenet_v2
from .resnet import resnet18, resnet50
from .vgg import vgg16

__all__ = [
    "convnext_atto",
    "convnext_tiny",
    "efficientnet_b0",
    "lenet5",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "mobilenet_v3_small",
    "resnet18",
    "resnet50",
    "vgg16",
]
