"""The engine runs what lies between layers too, so that a whole model is one call of it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from graph_fuzz import GLUE
from networks import Lambda, assert_same_behaviour, operators_run, ready, stages_run
from saved_models import AnchorFree, Biased, WithoutAutocast
from support import as_saved, assert_near
from torch import nn

from torch_ext import optimize, quantize, report

pytestmark = pytest.mark.usefixtures("no_grad")
X, OTHER = torch.randn(2, 4, 6, 7), torch.randn(3, 4, 9, 5)
VIEWS = {"aten::as_strided", "aten::permute", "aten::slice", "aten::unsqueeze", "aten::empty"}
each_form = pytest.mark.parametrize("inplace", [False, True], ids=["copy", "in place"])


def assert_is_one_call(fast, *inputs):
    run = operators_run(fast, *inputs)
    assert run.count("torch_ext::run_program") == 1
    assert {name for name in run if name.startswith("aten::")} <= VIEWS


@pytest.mark.parametrize("step", GLUE)
def test_an_operator_between_layers_costs_no_return_to_pytorch(step):
    function = eval(f"lambda self, a, b: ({step.format(a='a', b='b')}) * 1.5")
    model = Lambda(lambda m, x: function(m, m.a(x), m.b(x)), a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 3, padding=1))
    model.register_buffer("row", torch.randn(4))
    fast = optimize(model, (X,))
    for x in (X, OTHER):
        assert_same_behaviour(fast, model, x)
    assert_is_one_call(fast, X)


@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_grid_may_hold_any_value(padding_mode, align_corners):
    options = {"padding_mode": padding_mode, "align_corners": align_corners}
    model = Lambda(lambda self, call: F.grid_sample(self.a(call[0]), call[1].float(), **options), a=nn.Conv2d(4, 20, 1))
    points = torch.tensor([-1, 1, 0.3, -1.1, 1.1, 1e30, -3e9, torch.inf, -torch.inf, torch.nan])
    grid = torch.cartesian_prod(points, points).view(1, 10, 10, 2).expand(2, -1, -1, -1)
    fast = optimize(model, (call := (X, grid),))
    assert_near(fast(call), model(call), 1e-5)
    assert "torch_ext::grid_sample" in operators_run(fast, call)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(30, 16), nn.Embedding(20, 16)
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, ids, mask):
        x = self.norm(self.words(ids) + self.places(mask.cumsum(1) * mask))
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        hidden = F.scaled_dot_product_attention(q, k, v, (1.0 - mask[:, None, None].float()) * -1e9)
        total = (hidden.transpose(1, 2).flatten(2) * mask[..., None].float()).sum(1)
        return F.normalize(total / mask.sum(1, keepdim=True).clamp(min=1))


def tokens(batch, length):
    return torch.randint(30, (batch, length)), (torch.arange(length) < torch.randint(1, length, (batch, 1))).long()


@pytest.mark.parametrize("width", [130, 768, 5000])
def test_long_rows_are_gathered_by_transposed_indices(width):
    model = Lambda(
        lambda self, ids: self.head(self.table(ids.t())), table=nn.Embedding(9, width), head=nn.Linear(width, 4)
    )
    ids = torch.randint(9, (40, 33))
    assert_same_behaviour(fast := optimize(model.eval(), (ids,)), model, ids)
    assert "aten::embedding" not in operators_run(fast, ids)


def test_an_encoder_is_one_call_from_ids_to_embeddings():
    model = Encoder().eval()
    fast = optimize(copy.deepcopy(model), tokens(2, 7), inplace=True)
    for call in (tokens(2, 7), tokens(3, 12), tokens(5, 4)):
        assert_near(fast(*call), model(*call), 1e-5)
        assert_is_one_call(fast, *call)


@each_form
@pytest.mark.parametrize("index", [30, -1, 2**40])
def test_an_index_out_of_range_raises_as_in_pytorch(inplace, index):
    ids, mask = tokens(2, 7)
    fast = optimize(Encoder().eval(), (ids, mask), inplace=inplace)
    ids[1, 3] = index
    with pytest.raises(IndexError, match="out of range"):
        fast(ids, mask)


@each_form
def test_a_detector_that_keeps_its_anchors_is_one_call_at_any_size(inplace):
    model, x = ready(AnchorFree()), torch.randn(1, 3, 32, 32)
    fast = optimize(copy.deepcopy(model), (x,), inplace=inplace)
    for each in (x, torch.randn(2, 3, 17, 50), x):
        for _ in range(2):  # the second finds its anchors
            assert_near(fast(each), model(each), 1e-5)
        assert_is_one_call(fast, each)
    assert inplace or as_saved(fast)(torch.randn(1, 3, 8, 16)).shape == (1, 5, 42)


@pytest.mark.parametrize(
    "refresh",
    [
        lambda self, x: x.mean(),
        lambda self, x: (x.amax() > 100).float(),
        lambda self, x: torch.rand(()),
        lambda self, x: self.kept.sum() + 1,
        lambda self, x: torch.tensor(float(max([x.size(-1), *self.kept.view(-1).tolist()]))),
    ],
    ids=["values", "comparison", "noise", "count", "largest size"],
)
def test_what_is_kept_for_a_size_but_depends_on_more_stays_in_python(refresh):
    def forward(self, x):
        if self.shape != x.shape:
            self.shape, self.kept = x.shape, refresh(self, x)
        return self.a(x) + self.kept

    model = Lambda(forward, a=nn.Conv2d(4, 4, 1))
    model.shape, model.kept = None, torch.empty(0)
    assert "The model stays in Python" in report(optimize(model, (X,)))


@pytest.mark.parametrize("architecture", [Biased, WithoutAutocast])
def test_a_copy_is_one_call_though_the_model_fills_a_table_or_turns_autocast_off(architecture):
    model = architecture().eval()
    fast = optimize(model, (torch.randn(1, 3, 8, 8),))
    assert_same_behaviour(fast, model, x := torch.randn(2, 3, 9, 12))
    assert_is_one_call(fast, x)


@pytest.mark.parametrize(
    "fill",
    [
        lambda x: x.mean(),
        lambda x: x.amax((0, 2, 3)).argsort()[:, None, None],
        lambda x: torch.zeros(2).copy_(x.amax() > 100)[0],
        lambda x: (x.long() // 100).abs().amin().item(),
        lambda x: (x.long() // 100).abs().amin().view(1).tolist()[0],
        lambda x: torch.rand(()),
        lambda x: torch.tensor(x.size(-1) + 0.0),
        lambda x: x.size(0),
    ],
    ids=["values", "order", "comparison", "number", "list", "noise", "size", "batch"],
)
def test_what_the_first_call_decides_stays_in_python(fill):
    def forward(self, x):
        if self.kept is None:
            self.kept = fill(x)
        return self.a(x) + self.kept

    model = Lambda(forward, a=nn.Conv2d(4, 4, 1))
    model.kept = None
    assert "The model stays in Python" in report(optimize(model, (X,)))


@pytest.mark.parametrize("enabled", [False, True])
def test_a_copy_keeps_autocast_where_pytorch_would_notice_it(enabled):
    def forward(self, x):
        y = self.a(x)
        with torch.autocast("cpu", enabled=enabled):
            return torch.linalg.multi_dot([y.float()[0, 0], x[0, 0].T])

    model = Lambda(forward, a=nn.Conv2d(4, 4, 1))
    fast = optimize(model, (X,))
    assert "The model stays in Python" in report(fast) and "autocast" in report(fast)
    with torch.autocast("cpu"):
        assert fast(X).dtype == model(X).dtype


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.Mish(), nn.ELU(), nn.PReLU(), nn.PReLU(24, 0.4)], ids=str)
@pytest.mark.parametrize("groups", [1, 24])
def test_int8_fuses_every_activation(target, activation, groups):
    for slopes in activation.parameters():
        slopes.uniform_(-0.5, 0.5)
    model = nn.Sequential(nn.Conv2d(4, 24, 1), nn.Conv2d(24, 24, 3, groups=groups), activation, nn.Conv2d(24, 8, 1))
    fast = quantize(model.eval(), [X], progress=False, calibration="minmax")
    assert f"1: quantized_conv2d + {type(activation).__name__.lower()}" in fast.report
    assert [algorithm for _, algorithm in stages_run(fast, X)].count("elementwise") <= 1  # for the input
    assert (fast(X) - model(X)).norm() < 0.04 * model(X).norm()


@pytest.mark.parametrize(
    "after",
    [torch.zeros_like, lambda y: y.chunk(2, 3)[1], lambda y: y.squeeze(3), lambda y: y.roll(1, 3)],
    ids=["zeros_like", "chunk", "squeeze", "roll"],
)
def test_a_slice_may_reach_beyond_a_smaller_input(after):
    model = Lambda(lambda self, x: after(self.a(x)[:, :, :, :6]) + 1, a=nn.Conv2d(4, 4, 1))
    fast = optimize(model, (torch.randn(2, 4, 5, 8),))
    for width in (9, 4, 2):
        x = torch.randn(2, 4, 3, width)
        assert_near(fast(x), model(x), 1e-5)


@pytest.mark.parametrize("coordinates", [2, 3, 4])
def test_arithmetic_on_many_points_of_few_coordinates(coordinates):
    def forward(m, x):
        points, centres = m.a(x).unflatten(-1, (-1, coordinates)), m.b(x)[:, None]
        moved = points * centres + torch.arange(coordinates)
        return moved, torch.where(moved > 0.37, centres, 2)

    model = Lambda(forward, a=nn.Linear(8, 700 * coordinates), b=nn.Linear(8, coordinates))
    assert_same_behaviour(optimize(model, (torch.randn(2, 8),)), model, torch.randn(5, 8))
