import numpy as np
import pytest
from sklearn.metrics import f1_score, jaccard_score, top_k_accuracy_score

import anyconv as ac
from torch_oracle import normal

LABELS = np.random.default_rng(0).integers(0, 4, (10, 6))


def measured(output, target, *metrics):
    return ac.Session(ac.layers.Identity()).evaluate(output, target, metrics=metrics, batch_size=4)


def f1(scores, labels):
    return f1_score(labels, scores.argmax(1), average="macro")


def test_top_k_and_a_function_on_all_the_data_are_scikit_learns():
    scores, labels = normal(60, 4), LABELS.ravel()
    found = measured(scores, labels, ac.metrics.TopKAccuracy(2), f1)
    assert (found["top2_accuracy"], found["f1"]) == (top_k_accuracy_score(labels, scores, k=2), f1(scores, labels))
    assert measured(0 * scores, labels, ac.metrics.TopKAccuracy(1))["top1_accuracy"] == np.mean(labels == 0)


def test_iou_is_scikit_learns_without_ignored_labels_and_absent_classes():
    scores, labels = normal(10, 5, 6), np.where(LABELS == 3, -100, LABELS)
    scores[:, 4] = -9
    expected = jaccard_score(labels[labels >= 0], scores.argmax(1)[labels >= 0], average="macro")
    assert measured(scores, labels, ac.metrics.IoU())["iou"] == pytest.approx(expected)


def test_the_iou_of_one_channel_is_the_foregrounds_from_logits_or_probabilities():
    logits, mask = normal(10, 1, 6), LABELS % 2
    expected = jaccard_score(mask.ravel(), logits.ravel() > 0)
    for output, target in ((logits, mask), (1 / (1 + np.exp(-logits)), 1.0 * mask[:, None])):
        assert measured(output, target, ac.metrics.IoU())["iou"] == pytest.approx(expected)


@pytest.mark.parametrize(("mode", "epochs", "best"), [("max", 4, 2), ("min", 3, 1)])
def test_monitor_names_a_metric_of_the_users(mode, epochs, best):
    model, values, biases = ac.layers.Linear(4, 4), iter([1, 5, 3, 4, 9]), []
    x, y = normal(10, 4), LABELS[:, 0]
    options = {"loss": ac.losses.CrossEntropy(), "optimizer": ac.optim.SGD(0.1), "validation": (x, y), "epochs": 5}
    options |= {"metrics": {"mine": lambda *_: next(values)}, "monitor": "val_mine", "patience": 2}
    with pytest.raises(ac.ModelError, match='more or less of "val_mine"'):
        ac.Session(model).fit(x, y, **options)
    history = ac.Session(model).fit(x, y, mode=mode, callbacks=[lambda _: biases.append(model.bias.data)], **options)
    assert history["val_mine"] == [1, 5, 3, 4][:epochs]
    np.testing.assert_array_equal(model.bias.data, biases[best - 1])


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (ac.metrics.IoU, "the like of"),
        (lambda *_: 0, "as a dict"),
        (np.add, "one number"),
        (ac.metrics.TopKAccuracy(), "integer labels"),
    ],
)
def test_a_wrong_metric_is_named(metric, message):
    with pytest.raises(ac.Error, match=message):
        measured(normal(4, 3), normal(4, 3), metric)
