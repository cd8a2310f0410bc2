import sys

import huggingface_hub
import numpy as np
import pytest
import skimage
import torch

import anyconv as ac
from models.twins import twin_of
from onnx_oracle import assert_close, runtime, saved

CATS = range(281, 286)  # ImageNet's tabby to Egyptian cat


def pretrained(name, **options):
    try:
        return getattr(ac.models, name)(pretrained=True, **options)
    except ac.ModelError as error:
        if "Hugging Face hub" not in str(error):
            raise
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")


def cat(side):
    photo = skimage.transform.resize(skimage.data.chelsea()[:, 75:375], (side, side))
    return ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype(np.float32)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mobilenet_v3_small", [4.8411, 4.8902, 1.6667, -0.0112, 4.6773]),
        ("efficientnet_b0", [5.7048, 5.8299, 1.0863, 0.1986, 8.2227]),
        ("convnext_atto", [9.3816, 8.8577, 3.5603, 1.4549, 9.2683]),
    ],
)
def test_a_model_of_timms_gives_the_logits_that_timm_1_0_32_does(name, expected):
    np.testing.assert_allclose(ac.Session(pretrained(name)).run(cat(96))[0, CATS], expected, atol=2e-3)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_pretrained_resnet_sees_a_cat_as_onnx_runtime_and_pytorch_do(name, tmp_path):
    x, model = cat(224), pretrained(name)
    logits = ac.Session(model).run(x)
    assert logits.argmax() in CATS
    path = saved(model, tmp_path, input_shapes=[x.shape])
    expected = runtime(path)(x)
    assert_close(logits, expected, 1e-4)
    assert_close(ac.Session(path).run(x), expected, 1e-4)
    with torch.no_grad():
        assert_close(logits, twin_of(name, model, 1000)(torch.from_numpy(x)).numpy(), 1e-4)


def test_another_number_of_classes_gets_a_fresh_head_on_the_pretrained_body():
    whole, three = pretrained("resnet18").state_dict(), pretrained("resnet18", num_classes=3).state_dict()
    assert three["fc.weight"].shape == (3, 512)
    assert all(np.array_equal(three[name], whole[name]) for name in whole if not name.startswith("fc."))


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ac.Error, match=r"anyconv\[hub\]"):
        ac.models.resnet18(pretrained=True)


def test_a_cached_file_is_taken_without_asking_the_network(monkeypatch, tmp_path):
    ac.save(ac.models.resnet18(), tmp_path / "cached.safetensors")

    def cache(*_, revision, local_files_only=False):
        return tmp_path / "cached.safetensors" if local_files_only else pytest.fail("it asked the network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cache)
    ac.models.resnet18(pretrained=True)


def test_a_missing_network_names_the_download(monkeypatch):
    def unreachable(*_, revision, local_files_only=False):
        raise FileNotFoundError if local_files_only else ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(ac.Error, match=r"timm/resnet18\.a1_in1k.*network"):
        ac.models.resnet18(pretrained=True)
