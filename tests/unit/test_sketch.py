"""A sketch is the same for a dense tensor and a sparse one, and nearly so on a device without float64."""

import math

import pytest
import torch

from safegrad.probe.recording.sketch import Sketches

SHAPES = [(), (0,), (7,), (2048,), (50, 100), (1100, 1000)]


def sketch(tensor):
    sketches = Sketches()
    numbers = sketches.of(tensor)
    sketches.settle()
    return numbers


def drawn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=dtype)


@pytest.fixture(params=["imitated", pytest.param("cuda", marks=pytest.mark.cuda)])
def sketch_on_device(request, monkeypatch):
    def on_device(tensor):
        if request.param == "cuda":
            return sketch(tensor.cuda())
        with monkeypatch.context() as patched:
            patched.setattr(torch.Tensor, "is_cpu", False, raising=False)
            return sketch(tensor)

    return on_device


@pytest.mark.parametrize("shape", SHAPES[2:], ids=str)
def test_projections_estimate_a_distance(shape):
    first = drawn(*shape)
    second = first.flip(0)
    estimate = math.dist(sketch(first)[1:], sketch(second)[1:])
    assert sketch(first)[0] == pytest.approx(first.double().norm().item())
    assert 0.3 < estimate / (first - second).norm().item() < 2


def test_rows_that_swap_are_noticed():
    rows = drawn(40, 2048)
    swapped = [sketch(rows.index_copy(0, torch.tensor([0, row]), rows[[row, 0]])) for row in range(1, 40)]
    assert min(math.dist(sketch(rows), other) for other in swapped) > 1


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_device_gives_what_the_host_gives(shape, scale, sketch_on_device):
    tensor = drawn(*shape) * scale
    expected = sketch(tensor)
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16):
        assert sketch_on_device(tensor) == pytest.approx(expected, abs=1e-6 * expected[0], rel=0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_shows(value, sketch_on_device):
    assert not math.isfinite(sketch_on_device(torch.tensor([1.0, value]))[0])


def test_a_device_needs_no_float64(sketch_on_device):
    tensor = drawn(5000)
    # The directions are drawn once, on the host.
    sketch_on_device(tensor)
    with torch.profiler.profile(record_shapes=True) as profile:
        sketch_on_device(tensor)
    types = {kind for event in profile.profiler.kineto_results.events() for kind in event.dtypes()}
    assert ("float" in types, "double" in types) == (True, False)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda x: x.to_sparse(1)])
def test_a_sparse_tensor_has_the_sketch_of_its_dense_form(sparse, dtype, sketch_on_device):
    dense = drawn(700, 300, dtype=dtype) * (drawn(700, 1) > 0)
    expected = sketch(dense)
    assert sketch(sparse(dense)) == pytest.approx(expected)
    assert sketch_on_device(sparse(dense)) == pytest.approx(expected, abs=1e-6 * expected[0])


def test_a_sparse_tensor_is_not_made_dense():
    twice = torch.sparse_coo_tensor([[5, 5], [10**8, 10**8]], [1.0, 2.0], (10**9, 10**9), check_invariants=True)
    assert sketch(twice)[0] == 3
