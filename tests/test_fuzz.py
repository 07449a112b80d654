import fuzz


def test_seeded_fuzz():
    for seed in range(3000):
        fuzz.run_case(seed)
