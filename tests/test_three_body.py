import pytest
import torch
from support import assert_near, assert_same, ops, reference_three_body

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-11}


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_ring_of_a_hundred_points(target, dtype):
    x = torch.arange(100, dtype=dtype) / 100
    row_ptr, neighbors = torch.arange(101) * 16, ((torch.arange(100)[:, None] + torch.arange(1, 17)) % 100).flatten()
    forces = ops.three_body_forces(x, row_ptr, neighbors)
    assert forces[[0, 50, 99]].tolist() == pytest.approx([-314.90579, 0, 491.28366], abs=1e-3)
    assert_near(forces, reference_three_body(x, row_ptr, neighbors), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("distance", [-1e15, -3e7, -2e6, -8000.5, -200.25, -3.125, 0.5, 80.0])
def test_large_arguments(target, dtype, distance):
    """Two unequal neighbours, so that their sines do not cancel."""
    x, row_ptr, neighbors = (
        torch.tensor([0, -distance, -distance / 2], dtype=dtype),
        torch.tensor([0, 2, 2, 2]),
        torch.tensor([1, 2]),
    )
    assert_near(
        ops.three_body_forces(x, row_ptr, neighbors), reference_three_body(x, row_ptr, neighbors), TOLERANCE[dtype]
    )


def test_colliding_entries_over_many_blocks_on_any_thread_count():
    counts = torch.randint(0, 30, (20_000,))
    counts[777] = 50_000  # longer than a block
    x, row_ptr = (
        torch.rand(20_000, dtype=torch.float64),
        torch.cat([torch.zeros(1, dtype=torch.int64), counts.cumsum(0)]),
    )
    neighbors, rows = torch.randint(5, (int(row_ptr[-1]),)), torch.arange(20_000).repeat_interleave(counts)
    d = x[rows] - x[neighbors]
    total, exps, sines = (torch.zeros_like(x).index_add(0, rows, term) for term in (d, d.exp(), d.sin()))
    expected = (total * exps).index_add(0, neighbors, (d.sin() - d.exp()) * total[rows] - d * sines[rows])
    results = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(ops.three_body_forces(x, row_ptr, neighbors))
        assert_same(results[-1], results[0])
    assert_near(results[0], expected, 1e-11)


def test_no_points_and_no_neighbours():
    none = torch.empty(0, dtype=torch.int32)
    assert ops.three_body_forces(torch.empty(0), torch.tensor([0]), none).shape == (0,)
    assert ops.three_body_forces(torch.rand(3), torch.zeros(4, dtype=torch.int32), none).tolist() == [0, 0, 0]
