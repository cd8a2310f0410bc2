import numpy as np
from sklearn.linear_model import LogisticRegression

from anyconv.cli.probe import Examples, probe_with
from torch_oracle import normal


def test_the_probe_is_scikit_learns_logistic_regression():
    labels = np.arange(60) % 3
    features = normal(60, 20) + np.eye(20)[labels]
    features = (features - features.mean(0)) / features.std(0)
    expected = LogisticRegression(C=1 / 3, tol=1e-8).fit(features, labels)
    probe = probe_with(3, Examples(np.tile(4 * features + 1, (2, 1)), np.tile(labels, 2), copies=2), 3)
    np.testing.assert_allclose(
        (4 * features + 1) @ probe.weight.T + probe.bias, expected.decision_function(features), atol=0.02
    )
