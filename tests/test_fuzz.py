from collections import Counter

import fuzz
import graph_fuzz
import pytest


def test_seeded_fuzz():
    for seed in range(3000):
        fuzz.run_case(seed)


@pytest.mark.filterwarnings("ignore")
def test_seeded_models():
    counts = Counter()
    for seed in range(80):
        graph_fuzz.run_model(seed, counts, boost=6)
    assert counts["whole"] > 50 and counts["backend"] - counts["backend left a graph"] > 5 and counts["export"] > 0
    assert counts["in place"] > 0
    assert counts["refused calls"] < counts["calls"] / 10
