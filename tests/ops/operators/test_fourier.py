import numpy as np

import anyconv as ac
from onnx_oracle import assert_close, build, node, normal, saved, shaped


def as_pairs(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)


def test_a_complex_signal_matches_numpy_and_is_saved(tmp_path):
    x = normal(2, 21, 2)
    model = build([node("STFT", "x seven - seven", onesided=0)], {"x": x.shape}, stored={"seven": 7})
    expected = as_pairs(np.fft.fft((x[..., 0] + 1j * x[..., 1]).reshape(2, 3, 7)))
    assert_close(ac.Session(saved(ac.load(shaped(model, y=expected.shape)), tmp_path)).run(x), expected)


def test_an_stft_matches_numpy_and_has_a_gradient():
    x, window = normal(2, 50), np.hanning(16).astype(np.float32)
    model = ac.load(build([node("STFT", "x step window")], {"x": x.shape}, stored={"step": 5, "window": window}))
    frames = np.lib.stride_tricks.sliding_window_view(x, 16, 1)[:, ::5]
    assert_close(ac.Session(model).run(x), as_pairs(np.fft.rfft(frames * window)))
    assert not model.state_dict()
    ac.check_gradients(model, x)
