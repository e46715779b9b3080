import numpy as np

from byoc.driver import configure
from byoc.running.workload import Workload
from support.onnx_cases import parse_onnx


def seeded(seed=0):
    model = parse_onnx(
        """(int64[b,n] ids, int64[b,n] kinds, int64[b,n] attention_mask) => (float[b,n,1,2] y) {
            shaped = Unsqueeze(ids, last)
            a = Gather(words, shaped)
            k = Unsqueeze(kinds, last)
            b = Gather(types, k)
            y = Add(a, b)
        }""",
        last=np.array([2]),
        words=np.zeros((1000, 2), np.float32),
        types=np.zeros((3, 2), np.float32),
    )
    return Workload.of(model, configure(), None, keep_open=False, seed=seed).feeds


def test_seeded_indices_span_their_tables():
    feeds = seeded()
    assert feeds["ids"].shape == (2, 32)
    assert 0 <= feeds["ids"].min() < 100 < 900 < feeds["ids"].max() < 1000
    assert set(feeds["kinds"].flat) == {0, 1, 2}


def test_a_seeded_mask_pads_the_end_of_each_row():
    assert seeded()["attention_mask"].tolist() == [[1] * 24 + [0] * 8] * 2


def test_the_seed_decides():
    assert np.array_equal(seeded(1)["ids"], seeded(1)["ids"])
    assert not np.array_equal(seeded(1)["ids"], seeded(2)["ids"])
