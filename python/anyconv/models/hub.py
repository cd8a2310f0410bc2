"""Pretrained weights from the Hugging Face hub, at pinned revisions."""

from __future__ import annotations

import json
from contextlib import suppress

from ..errors import ModelError, UnsupportedError
from ..layers.base.layer import Layer
from ..layers.base.weight_files import read_safetensors
from ..system.files import read_file

REVISIONS = {
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "timm/convnext_atto.d2_in1k": "435c0a8d02d5b872e90c8cde36887465982cb399",
    "timm/convnext_tiny.fb_in1k": "b43a6303c9fcf176d2d707478a128c2c91e93528",
    "timm/efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}


def load_pretrained(model: Layer, repository: str, *, head: str) -> None:
    """The layer named `head` keeps its fresh weights if it has another number of classes than the download."""
    weights = read_safetensors(download(repository, "model.safetensors"))[0]
    fresh = {name: state.data for name, state in model._states().items() if name.startswith(f"{head}.")}
    if any(name in weights and weights[name].shape != array.shape for name, array in fresh.items()):
        weights.update(fresh)
    model.load_state_dict(weights)


def imagenet_classes() -> list[str]:
    """The weights come without the classes' names; this model's configuration has them."""
    names = json.loads(read_file(download("microsoft/resnet-50", "config.json")))["id2label"]
    return [names[str(index)] for index in range(len(names))]


def download(repository: str, filename: str) -> str:
    """The path of a file in the hub's cache, which serves it without the network from the second time on."""
    try:
        import huggingface_hub
    except ImportError:
        raise UnsupportedError('Pretrained weights need the `hub` extra: pip install "anyconv[hub]".') from None
    revision = REVISIONS[repository]
    with suppress(FileNotFoundError):
        return huggingface_hub.hf_hub_download(repository, filename, revision=revision, local_files_only=True)
    try:
        return huggingface_hub.hf_hub_download(repository, filename, revision=revision)
    except Exception as error:  # the hub's versions and transports raise types that share no narrower base
        raise ModelError(
            f'Cannot download "{filename}" of {repository} from the Hugging Face hub, and it is not in the cache. '
            f"Check the network, or copy the cache from a machine that has the file. ({error})"
        ) from error
