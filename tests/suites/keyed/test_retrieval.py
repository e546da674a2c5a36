import numpy as np
import pytest

from kbench import KbenchError
from kbench.suites.keyed.retrieval import Retrieval


@pytest.mark.parametrize(
    ("keep", "n", "metric", "least"),
    [
        ("recognition", 128, "recall_exact", 0.95),
        ("recognition", 512, "acc9", 0.95),
        ("recognition", 1024, "acc9", 0.72),
        ("recall", 256, "recall_exact", 0.47),
    ],
)
def test_it_comes_close_to_the_ceiling_in_4096_measured_bits(evaluate, keep, n, metric, least):
    _, scores = evaluate(Retrieval(keep=keep), n, 8, test=2000 if keep == "recall" else 600)
    assert scores.details["state_bits"] == 4096
    assert scores.outcomes[metric].mean >= least


@pytest.mark.parametrize(("n", "length", "vocabulary"), [(1, 1, 16), (3, 5, 3), (40, 9, 256), (20, 11, 2)])
def test_with_rows_to_spare_it_recalls_everything(means, n, length, vocabulary):
    assert set(means(Retrieval(8192), n, length, vocabulary=vocabulary).values()) == {1}


@pytest.mark.parametrize("keep", ["recognition", "recall"])
@pytest.mark.parametrize(("bits", "n", "length"), [(8, 64, 8), (104, 7, 3), (1000, 90, 8), (64, 2, 64)])
def test_the_state_fits_and_no_sample_depends_on_its_batch(evaluate, keep, bits, n, length):
    ([together], scores), ([apart], _) = (
        evaluate(Retrieval(bits, keep), n, length, batch_size=size, test=12) for size in (None, 1)
    )
    assert scores.details["state_bits"] <= bits
    assert together.equals(apart)


def test_a_full_table_loses_few_keys():
    rng, memory = np.random.default_rng(0), Retrieval(keep="recall")
    keys = rng.random((20, 2048)).argsort(1)[:, :128].astype(np.uint16)
    sequences = rng.integers(0, 16, (20, 128, 8), np.uint8)
    state = memory.write(keys, sequences)
    kept = [(memory.recall(state, keys[:, i]) == sequences[:, i]).all(1) for i in range(128)]
    assert 0.985 < np.mean(kept) < 1


def test_keep_has_two_values():
    with pytest.raises(KbenchError, match="recognition or recall"):
        Retrieval(keep="both")
