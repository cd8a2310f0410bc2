"""Exports torchvision's Mask R-CNN, with random weights, for published_files.py. It needs no anyconv."""

from __future__ import annotations

import sys

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn


def main(path: str) -> None:
    torch.manual_seed(0)
    limits = {"min_size": 192, "max_size": 256, "rpn_post_nms_top_n_test": 60, "box_detections_per_img": 20}
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=5, **limits).eval()
    for name, module in model.named_modules():
        if name.endswith("bn3"):  # or the activations grow until the scores are all 0 or 1
            torch.nn.init.constant_(module.weight, 0.2)
    images, axes = [torch.rand(3, 160, 200)], {"image": [1, 2], "boxes": [0], "labels": [0], "scores": [0]}
    axes["masks"] = [0, 2, 3]
    names = list(axes)
    torch.onnx.export(
        model,
        (images,),
        path,
        dynamo=False,
        opset_version=17,
        input_names=names[:1],
        output_names=names[1:],
        dynamic_axes=axes,
    )


if __name__ == "__main__":
    main(sys.argv[1])
