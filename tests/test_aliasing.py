"""Memory that the model shares stays shared, and nothing else is."""

import pytest
import torch
from networks import Lambda, assert_same_behaviour, operators_run
from support import as_saved, assert_near, channels_last, scripted
from torch import nn

from torch_ext import optimize, quantize

X = torch.randn(2, 3, 10, 10)


def with_convs(function):
    return Lambda(function, a=nn.Conv2d(3, 8, 3, padding=1), b=nn.Conv2d(8, 8, 1))


def through(view):
    def write(self, x):
        y = self.a(x)
        view(y).clamp_(max=9)  # the example is too small for this to show
        return self.b(y)

    return with_convs(write)


VIEWS = {
    "flatten": lambda y: y.flatten(1),
    "contiguous": lambda y: y.contiguous(),
    "a cast that changes nothing": lambda y: y.float(),
    "a reshape that copies": lambda y: y.mT.reshape(-1),
    "a crop, which a reshape copies": lambda y: y[..., 1:].reshape(y.size(0), -1),
    "pixels as rows": lambda y: y.permute(0, 2, 3, 1).reshape(-1, 8),
    "einsum": lambda y: torch.einsum("abcd->dcba", y),
    "a chunk": lambda y: y.chunk(2, 1)[1],
}


@pytest.mark.filterwarnings("ignore:torch_ext")
@pytest.mark.parametrize("form", ["in place", "backend"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:], lambda x: nn.functional.dropout(x, training=False), lambda x: torch.einsum("a...->...a", x)],
    ids=["slice", "dropout", "einsum"],
)
def test_a_capture_does_not_repeat_a_write_to_an_input_or_a_buffer(view, form, no_grad, fresh_dynamo):
    def forward(self, x):
        view(x).mul_(2), view(self.count).add_(1)
        return self.a(x)

    model = with_convs(forward)
    model.register_buffer("count", torch.zeros(2, 2))
    fast = optimize(model, inplace=True) if form == "in place" else torch.compile(model, backend="torch_ext")
    fast(x := X.clone())
    assert torch.equal(x[1], X[1] * 2) and model.count[1, 1] == 1


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_reaches_the_base_exactly_where_it_did(view, layout):
    model = through(VIEWS[view])
    fast = optimize(model, (layout(X),))
    for shape in [(2, 3, 10, 10), (2, 3, 13, 6)]:
        x = layout(torch.randn(shape) * 50)
        assert_same_behaviour(fast, model, x)
        assert "aten::convolution" not in operators_run(fast, x)


def test_a_layout_that_would_change_what_a_write_reaches_is_refused():
    fast = optimize(through(VIEWS["flatten"]), (X,))
    for runner in (fast, *scripted(fast)):
        with pytest.raises(RuntimeError, match="depends on them"):
            runner(channels_last(X))


def views_a_part(self, x):
    y = self.a(x)
    if x.sum() < 1e9:  # it keeps the model in Python
        y.permute(0, 2, 3, 1).reshape(-1, 8).mul_(2)
    return y


def test_a_part_follows_the_layout_of_its_input():
    model = with_convs(views_a_part)
    fast = optimize(model, (X,))
    for call, x in enumerate((X, channels_last(X)) * 2):
        assert_same_behaviour(fast, model, x, ours=call != 1)  # one call of the original shows the new layout
    assert "aten::convolution" not in operators_run(fast, x)


def reads_before_and_after(self, x):
    y = self.a(x)
    early = self.b(y)
    y[:, :4] *= -2
    return early + self.b(y).relu()


def test_a_layer_is_never_moved_across_a_write():
    model = with_convs(reads_before_and_after)
    assert_same_behaviour(optimize(model, (X,)), model, X)
    assert_near(quantize(model, [X], progress=False)(X), model(X).detach(), 0.05)


def shares(self, x):
    y = self.a(x)
    return y, y[:, 1], y.flatten(2), y.clone(), x[0], x.clone()


@pytest.mark.parametrize("convert", [lambda fast: fast, as_saved])
def test_outputs_share_memory_as_the_models_do(convert):
    x = torch.randn(3, 3, 7, 5)
    with torch.no_grad():
        results = [*convert(optimize(with_convs(shares), (X,)))(x), x]
    addresses = [result.untyped_storage().data_ptr() for result in results]
    assert [addresses.index(address) for address in addresses] == [0, 0, 0, 3, 4, 5, 4]


def writes_after_a_break(self, x):
    y = self.a(x)
    rows, bias = y.flatten(2), self.b.bias[:2]
    torch._dynamo.graph_break()
    rows.mul_(2)
    bias.add_(1)
    return self.b(y)


@torch.no_grad()
def test_views_outlive_a_graph_break():
    model, twin = with_convs(writes_after_a_break), with_convs(writes_after_a_break)
    twin.load_state_dict(model.state_dict())
    compiled = torch.compile(model, backend="torch_ext")
    for _ in range(3):
        assert_near(compiled(X), twin(X), 1e-5)
    assert "aten::convolution" not in operators_run(compiled, X)


@pytest.mark.parametrize(
    "constant",
    [
        lambda self, x: torch.arange(50.0)[: x.size(3)],
        lambda self, x: (self.b.bias * 2).expand(x.size(0), 8)[0],
        lambda self, x: torch.ones(4, 4).t(),
        lambda self, x: torch.zeros(3).add_(x.sum((0, 2, 3))),
    ],
)
def test_the_caller_never_gets_a_stored_tensor(constant):
    model = with_convs(lambda self, x: (self.a(x), constant(self, x)))
    fast = optimize(model, (X,))
    for runner in (fast, *scripted(fast)):
        runner(X)[1].fill_(77)
        assert_same_behaviour(runner, model, X)


def add_into_a_slice(m, x):
    y = m.a(x)
    for _ in range(2):
        part = torch.cat([m.b(y), y], 1)[:, :8]
        part += y
        y = part.relu_()
    return m.b(y)


def test_a_write_into_a_slice_that_alone_is_read_runs_in_the_engine():
    model = with_convs(add_into_a_slice)
    fast = optimize(model, (X,))
    assert_same_behaviour(fast, model, torch.randn(3, 3, 7, 9))
    assert operators_run(fast, X).count("torch_ext::run_program") == 1


@pytest.mark.parametrize(
    "rest",
    [
        lambda m, y, part: m.b(y),
        lambda m, y, part: part,
        lambda m, y, part: part.flatten(2).mul_(2) * 1,
        lambda m, y, part: torch.randn_like(part),
        lambda m, y, part: (part * 1, part.mul_(2) * 1),
    ],
    ids=["the base", "the slice", "a view", "random numbers", "a reader between writes"],
)
def test_a_write_into_a_slice_keeps_what_shows_its_memory(rest):
    def forward(m, x):
        y = m.a(x)
        return rest(m, y, y[:, 2:5].add_(x))

    model = with_convs(forward)
    results = []
    for each in (optimize(model, (X,)), model):
        torch.manual_seed(0)
        results.append(each(X))
    torch.testing.assert_close(*results, check_stride=True)


def test_a_write_into_a_slice_reads_its_operand_before_that_changes():
    def forward(m, x):
        y = m.a(x)
        other = m.b(y)
        other[:, 0] = 1
        part = y[:, :].add_(other)
        other[:, 1] = 2
        return m.b(other) * part

    model = with_convs(forward)
    assert_same_behaviour(optimize(model, (X,)), model, X)
