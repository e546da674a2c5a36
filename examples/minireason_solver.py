"""A linear solver for registers of bits, trained by gradient descent, that logs its progress.

kbench run --protocol minireason-v1 --model examples/minireason_solver.py:Linear -O epochs=100
"""

import numpy as np


class Linear:
    fingerprint = "1"  # It reads nothing but this file, so its answers may be cached.

    def __init__(self, epochs=50, rate=0.5):
        self.epochs, self.rate = epochs, rate

    def fit(self, pairs, progress=lambda *predict, **numbers: None):
        inputs = np.array([features(pair.input) for pair in pairs])
        outputs = np.array([pair.output for pair in pairs])
        weights = np.zeros((inputs.shape[1], outputs.shape[1]))

        def predict(register):
            return features(register) @ weights > 0

        for epoch in range(1, self.epochs + 1):
            errors = 1 / (1 + np.exp(-inputs @ weights)) - outputs
            weights -= self.rate * inputs.T @ errors / len(pairs)
            if epoch % 10 == 0:
                progress(predict, step=epoch, loss=np.mean(errors**2))
        return predict


def features(register):
    return np.append(2 * np.array(register) - 1, 1)
