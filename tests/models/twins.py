"""The networks of `ac.models` in torch.nn, written from their papers with torchvision's key names."""

from collections import OrderedDict

import torch
from torch import nn


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def lenet5(classes):
    features = [
        nn.Conv2d(1, 6, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    classifier = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)]
    return named(features=nn.Sequential(*features), flatten=nn.Flatten(), classifier=nn.Sequential(*classifier))


def vgg16(classes):
    features, channels = [], 3
    for entry in [64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512, 0]:
        features += [nn.Conv2d(channels, entry, 3, padding=1), nn.ReLU()] if entry else [nn.MaxPool2d(2)]
        channels = entry or channels
    hidden = [nn.Linear(25088, 4096), nn.ReLU(), nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()]
    return named(
        features=nn.Sequential(*features),
        avgpool=nn.AdaptiveAvgPool2d(7),
        flatten=nn.Flatten(),
        classifier=nn.Sequential(*hidden, nn.Linear(4096, classes)),
    )


class Residual(nn.Module):
    def __init__(self, channels, convolutions):
        super().__init__()
        self.depth, width = len(convolutions), channels
        for index, (out, kernel, stride) in enumerate(convolutions, 1):
            self.add_module(f"conv{index}", nn.Conv2d(width, out, kernel, stride, kernel // 2, bias=False))
            self.add_module(f"bn{index}", nn.BatchNorm2d(out))
            width = out
        stride = max(stride for _, _, stride in convolutions)
        projection = [nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.relu = nn.ReLU()
        self.downsample = nn.Sequential(*(projection if (stride, width) != (1, channels) else []))

    def forward(self, x):
        y = x
        for index in range(1, self.depth + 1):
            y = getattr(self, f"bn{index}")(getattr(self, f"conv{index}")(y if index == 1 else self.relu(y)))
        return self.relu(y + self.downsample(x))


def resnet(depths, block, classes):
    stages, channels = {}, 64
    for stage, depth in enumerate(depths):
        blocks = []
        for index in range(depth):
            convolutions = block(64 << stage, 2 if stage and not index else 1)
            blocks.append(Residual(channels, convolutions))
            channels = convolutions[-1][0]
        stages[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    stem = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU()}
    head = {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(channels, classes)}
    return named(**stem, maxpool=nn.MaxPool2d(3, 2, 1), **stages, **head)


def resnet18(classes):
    return resnet([2, 2, 2, 2], lambda width, stride: [(width, 3, stride), (width, 3, 1)], classes)


def resnet50(classes):
    return resnet([3, 4, 6, 3], lambda width, stride: [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)], classes)


def unit(channels, out, kernel, stride=1, groups=1):
    conv = nn.Conv2d(channels, out, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out), nn.ReLU6())


class Inverted(nn.Module):
    def __init__(self, channels, hidden, out, stride):
        super().__init__()
        widen = [unit(channels, hidden, 1)] if hidden > channels else []
        narrow = [nn.Conv2d(hidden, out, 1, bias=False), nn.BatchNorm2d(out)]
        self.conv = nn.Sequential(*widen, unit(hidden, hidden, 3, stride, hidden), *narrow)
        self.adds = (stride, out) == (1, channels)

    def forward(self, x):
        return self.conv(x) + x if self.adds else self.conv(x)


def mobilenet_v2(classes):
    widths = [16] + [24] * 2 + [32] * 3 + [64] * 4 + [96] * 3 + [160] * 3 + [320]
    blocks = [Inverted(32, 32, 16, 1)]
    for index in range(1, len(widths)):
        before = widths[index - 1]
        blocks.append(Inverted(before, 6 * before, widths[index], 2 if index in (1, 3, 6, 13) else 1))
    return named(
        features=nn.Sequential(unit(3, 32, 3, 2), *blocks, unit(320, 1280, 1)),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes)),
    )


def twin_of(name, model, classes):
    """The twin with the model's weights. Loading is strict, so keys and shapes must be the same."""
    with torch.device("meta"):
        twin = globals()[name](classes)
    twin.load_state_dict({key: torch.from_numpy(array) for key, array in model.state_dict().items()}, assign=True)
    return twin.eval()
