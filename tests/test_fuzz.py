import random
from collections import Counter

import fuzz
import graph_fuzz
import in_place_fuzz
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def test_seeded_fuzz():
    for seed in range(3000):
        fuzz.run_case(seed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_seeded_models(count):
    counts = Counter()
    for seed in range(count):
        graph_fuzz.run_model(seed, counts, boost=6)
    assert counts["whole"] > count * 5 / 8 and counts["backend"] - counts["backend left a graph"] > count / 16
    assert counts["export"] > 0 and counts["in place"] > 0
    assert counts["refused calls"] < counts["calls"] / 10


def test_the_fuzzer_covers_every_operator():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            checked.add(func.name())
            return func(*args, **(kwargs or {}))

    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torch_ext::")}
    operators, checked, rng = (
        {name for name in registered if "::_" not in name and "._" not in name},
        set(),
        random.Random(0),
    )
    with Names():
        for case in fuzz.CASES * 30:
            if case is not fuzz.wild_arguments:
                case(rng)
    for operator, arguments in fuzz.valid_calls():
        operator(*arguments)
    assert operators - checked == {f"torch_ext::check_{each}" for each in ("sizes", "dtype", "layout")}
    # Programs are spoilt by `test_a_damaged_program_gets_a_clear_error`.
    assert operators - {operator.default.name() for operator, _ in fuzz.valid_calls()} == {"torch_ext::run_program"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sequences", [40, pytest.param(300, marks=pytest.mark.slow)])
def test_seeded_actions_on_a_model_in_place(sequences):
    counts = Counter()
    for seed in range(0, sequences, in_place_fuzz.SEQUENCES_PER_MODEL):
        in_place_fuzz.run_model(seed, counts)
    assert counts["on our kernels"] > 0.9 * counts["actions"]
