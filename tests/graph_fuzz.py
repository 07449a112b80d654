"""Random models against eager PyTorch, by values, strides and aliasing: `graph_fuzz.py [models] [first seed]`."""

import copy
import io
import itertools
import pickle
import random
import sys
import traceback
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from networks import ready
from support import HAS_TORCHSCRIPT
from torch import nn

import torch_ext
from torch_ext._runtime.source import function_from

# In a step, {a} and {b} are earlier values, and {c} is the size of {a}'s second dimension.
LAYERS = [
    *["nn.Conv2d({c}, 4, 3, padding=1)"] * 3,
    "nn.Conv2d({c}, {c}, 1, bias=False)",
    "nn.Conv2d({c}, {c}, 3, padding=1, groups={c})",
    "nn.Conv2d({c}, 4, 3, 2, 1)",
    *("Branches({c}, 1)", "Branches({c}, {c})"),
    "nn.Conv2d({c}, 4, 2, padding='same')",
    "nn.Conv1d({c}, 4, 3, padding=1)",
    "nn.ConvTranspose2d({c}, 4, 2, 2)",
    "nn.BatchNorm2d({c})",
    "nn.BatchNorm1d({c})",
    "nn.Linear({last}, 4)",
    "nn.MaxPool2d(3, 2, 1)",
    "nn.AvgPool2d(2, ceil_mode=True)",
    "nn.AdaptiveAvgPool2d(1)",
    "nn.Dropout()",
    "nn.Identity()",
    "nn.ReLU(inplace=True)",
    "nn.Hardswish(inplace=True)",
    "nn.Conv2d({c}, 4, 3, padding=1, padding_mode='reflect')",
    "nn.ConvTranspose2d({c}, {c}, 2, 1, groups={c}, dilation=2)",
    "nn.Conv3d({c}, 4, 3, padding=1)",
    *("nn.LayerNorm({last}, 0.1)", "nn.GroupNorm(1, {c}, 0.1)", "nn.PReLU({c})", "nn.Upsample(scale_factor=2)"),
]
ARITHMETIC = [
    *("{a} + {b}", "{a} + {b}", "{a} * {b}", "{a} - {b}", "torch.add({a}, {b}, alpha=2)", "{a} * {a}.sigmoid()"),
    *(
        "{a} * 1.5",
        "{a} / 4",
        "2 - {a}",
        "{a} + 1",
        "{a} + True",
        "{a} * self.row[:1]",
        "{a} + self.row[:, None, None]",
    ),
    *("{a}.relu()", "F.gelu({a})", "F.leaky_relu({a}, 0.3)", "{a}.clamp(-0.5, 0.75)", "{a}.clamp(1, -1)"),
    *("{a}.clamp(min={b})", "{a}.clamp_min(self.row[0])", "torch.cat([{a}, {b}], 1)", "torch.cat([{a}], 1)"),
    *("{a}.mean((2, 3))", "{a}.mean((-1, -2), keepdim=True)", "{a}.sum(1)", "{a}.max(1)[0]", "{a} @ {b}.mT"),
    *("F.pad({a}, (1, 0, 0, 1))", "F.pad({a}, (1, 1))", "{a}.clone()", "{a}.softmax(1)", "torch.zeros_like({a})"),
    *("{a}.tanh()", "F.scaled_dot_product_attention({a}, {b}, {b})", "({a} @ {b}.mT / 4).softmax(-1) @ {b}"),
    "F.conv2d({a}, {b}[:1, :, :1, :1])",
]
VIEWS = [
    *("{a}.permute(0, 2, 3, 1)", "{a}.permute(0, 3, 1, 2)", "{a}.transpose(1, -1)", "{a}.mT", "{a}.detach()"),
    *("{a}.flatten(2)", "{a}.flatten(1)", "{a}.reshape(-1, {a}.size(-1))", "{a}.view({a}.size(0), -1)"),
    *("{a}.view_as({b})", "{a}.contiguous()", "{a}.contiguous(memory_format=torch.channels_last)"),
    *("{a}[:, :2]", "{a}[:, 0]", "{a}[..., ::2]", "{a}[:, :, 1:]", "{a}[:, :, :6]", "{a}[0]", "{a}[None]"),
    *("{a}.chunk(2, 1)[1]", "{a}.unbind(1)[0]", "{a}.squeeze()", "{a}.squeeze(2)", "{a}.unsqueeze(2)"),
    *("{a}[:, :1].expand_as({b})", "torch.einsum('nchw->nhwc', {a})", "torch.broadcast_tensors({a}, {b})[0]"),
    *("{a}.view(torch.int32).view({a}.dtype)", "{a}.unflatten(1, (2, -1))", "{a}.diagonal(0, -1, -2)"),
]
WRITES = [
    *("{a}.mul_(-1.5)", "{a}.add_({b})", "{a}.relu_()", "{a}.clamp_(min=-0.25)", "{a}.pow_(2)", "{a}.gt_(0.37)"),
    *("{a}.copy_({b})", "{a}.zero_()", "{a}.masked_fill_({b} > 0.37, 2)", "{a}.sigmoid_()", "{a}.cumsum_(1)"),
    *("{a}; {a}[:, :1] = 3", "{a}; {a}[..., 1:] += {b}[..., :1] * 1", "torch.neg({a} + 1, out={a})"),
    *("({a} * 1)[:, :4].add_({b})", "{a}[..., 1:].relu_() * 1"),
    *("({a} * 1).unsqueeze_(1)", "({a} * 1).transpose_(0, 1)", "{a}; {a}[{b} > 0.37] = 1"),
]
SIZES = [
    *("{a} * {b}.size(-1)", "{a} / {b}.numel()", "{a} * {b}.size(-1) ** -0.5", "{a}[..., : {b}.size(-1) // 2 + 1]"),
    *("{a} + torch.arange({a}.size(-1))", "{a} * torch.arange(0, {a}.size(-1), 1.0)", "torch.ones({a}.shape)"),
    *("{a} + torch.linspace(-1, 1, {a}.size(-1))", "torch.arange(40.0)[: {a}.size(-1)]", "torch.ones(3, 4)"),
    *(
        "F.interpolate({a}, {b}.shape[2:])",
        "F.avg_pool2d({a}, {a}.shape[2:])",
        "self.row * 2",
        "torch.tensor([1.0, 2])",
    ),
]
DTYPES = [
    *("{a}.float()", "{a}.float()", "{a}.double()", "{a}.bfloat16()", "{a}.to({b}.dtype)", "{a}.type_as({b})"),
    *("{a} > 0.37", "({a} > 0.37) + ({b} < 0.11)", "({a} > 0.37).int()", "{a}.to(torch.float32, copy=True)"),
]
BRANCHES = [
    *("{a} * 2 if {b}.size(-1) > 6 else {a}", "-{a} if {b}.size(0) == 1 else {a}", "{a} * {b}.dim()"),
    *("{a} if {b}.is_floating_point() else {a} + 1", "{a} + 1 if {b}.is_contiguous() else {a}", "{a} * len({b})"),
    *("{a} + 1 if {b}.flatten()[0] > 0.37 else {a}", "{a} * ({b}.size(0) if type({b}.size(0)) is int else 2)"),
    "{a}; torch._dynamo.graph_break()",
]
GLUE = [
    *("torch.where({a} > 0.37, {a}, {b})", "{a}.masked_fill({b} < 0.11, -2)", "{a}.maximum({b})", "{a}.abs().sqrt()"),
    *("({a} * {a} + 1).rsqrt()", "({a}.abs() + 1).log()", "{a}.tanh().exp()", "{a}.tanh().sin()", "{a}.tanh().cos()"),
    *("{a} ** 2", "({a}.abs() + 1) ** 0.3", "{a} / ({b}.abs() + 1)", "~({a} > 0.37) & ({b} < 0.11)", "-{a}"),
    *("{a}.mean(-1, keepdim=True)", "{a}.sum((0, 2))", "{a}.amax((1, -1))", "{a}.min(-1, True)[0]", "{a}.cumsum(-1)"),
    *("({a} > 0.37).any(1)", "({a} > 0.37).all(-1, True)", "({a} > 0.37).sum(1)", "({a} > 0.37).long().argmax(-1)"),
    *(
        "F.normalize({a}, dim=1, eps=0.1)",
        "{a} * ({a}.pow(2).mean(-1, True) + 0.1).rsqrt()",
        "{a}.tril()",
        "{a}.triu(1)",
    ),
    *("torch.cat([{a}, {b}], -1)", "torch.cat([{a}, {b}])", "torch.stack([{a}, {b}], 2)", "{a}.roll((1, -2), (0, -1))"),
    *("{a}.repeat(1, 2, 1, 1)", "{a}.repeat_interleave(2, 1)", "F.pad({a}, (-1, 2), value=1)", "{a}.narrow(1, 1, 1)"),
    *(
        "F.embedding(({a} > 0.37).long(), self.row.view(2, 2))",
        "self.row[({a} > 0.37).long() - 1]",
        "{a}[:, [1, 0, -1]]",
    ),
    *("{a}.gather(-1, ({b} > 0.37).long())", "{a}.index_select(-1, torch.arange({a}.size(-1)) // 2)"),
    "{a}.clone().index_copy_(-1, torch.arange({a}.size(-1)).flip(0)[:2], {a}[..., :2] * 2)",
    *("torch.full_like({a}, 2) - {b}", "{a}.new_ones({b}.shape) * {b}", "{a} + torch.arange({a}.size(-1)) % 3"),
    *(f"(({{a}} > 0.37).float() / ({{b}} < 0.11)).{name}()" for name in ("isnan", "isinf", "isfinite")),
    *("torch.addcmul({a}, {b}, {a})", "torch.addcdiv({a}, {b}, {a}.abs() + 1, value=-0.3)", "F.glu({a}, 1)"),
    "F.grid_sample({a}.repeat(1, 2, 1, 1), {b}[:, :2].movedim(1, -1).tanh() * 1.2, align_corners=False)",
    *("{a}.split([1, 3], 1)[1]", "{a}.movedim(1, -1)", "torch.einsum('...c,...d->...cd', {a}, {a})[..., :2]"),
]
KINDS = [(LAYERS, 7), (GLUE, 6), (ARITHMETIC, 5), (VIEWS, 6), (WRITES, 4), (SIZES, 1), (DTYPES, 1.5), (BRANCHES, 0.5)]


class Branches(nn.ModuleList):
    def __init__(self, channels, groups):
        convs = [nn.Conv2d(channels, channels, taps, padding=taps // 2, groups=groups) for taps in (3, 1)]
        super().__init__([nn.BatchNorm2d(channels), *convs])

    def forward(self, x):
        return self[0](x) + self[1](x) - self[2](x)


class RandomModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("row", torch.randn(4))
        self.lines, self.training = [], False

    def source(self, outputs):
        lines = ["import torch.nn.functional as F", *self.lines, f"return ({''.join(f'{name}, ' for name in outputs)})"]
        return "def forward(self, v0):\n" + "".join(f"    {line}\n" for line in lines)


def random_inputs(rng):
    """The example, and then others of its layout."""
    layout = rng.choice([torch.contiguous_format, torch.contiguous_format, torch.channels_last])
    shapes = [(rng.choice([1, 2]), 4, rng.randint(5, 8), rng.randint(5, 8))]
    shapes += [(rng.randint(1, 3), 4, rng.randint(low, 11), rng.randint(low, 11)) for low in (1, 4)]
    return [torch.randn(shape).contiguous(memory_format=layout) for shape in shapes]


def try_step(model, line, name, scopes):
    """True if the line runs on every input. A failed one may have written, which changes no size."""
    try:
        for scope in scopes:
            exec(line, {"torch": torch, "F": F, "self": model}, scope)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return False
    return all(0 < scope[name].numel() < 20_000 for scope in scopes)


def random_model(rng, inputs):
    model, scopes, names = RandomModel(), [{"v0": x.clone()} for x in inputs], ["v0"]
    steps = rng.randint(3, 9)
    for _ in range(200):
        kind = rng.choices(*zip(*KINDS, strict=True))[0] if len(names) > 1 or rng.random() < 0.2 else LAYERS
        a, b = names[-1] if rng.random() < 0.6 else rng.choice(names), rng.choice(names)
        name, sizes = f"v{len(names)}", {scope[a].shape[1:2] + scope[a].shape[-1:] for scope in scopes}
        if len(min(sizes)) < 2 or (kind is WRITES and a == "v0" and rng.random() < 0.8):
            continue
        step = rng.choice(kind).format(a=a, b=b, c=min(sizes)[0], last=min(sizes)[1])
        if kind is LAYERS:
            model.add_module(f"layer{len(names)}", ready(eval(step)))
            step = f"self.layer{len(names)}({a})"
        if try_step(model, f"{name} = {step}", name, scopes):
            model.lines.append(f"{name} = {step}")
            names.append(name)
        if len(names) > steps:
            break
    source = model.source([names[-1], *rng.choices(names, k=rng.choice([0, 0, 1, 2]))])
    model.__class__ = type("RandomModel", (RandomModel,), {"forward": function_from(source)})
    return model, source


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def sharing(tensors):
    return [
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a, b in itertools.combinations(tensors, 2)
    ]


def compare(runner, model, x, tolerance, in_memory):
    """The input counts as an output, since a model may write to it."""
    given, original = x.clone(), x.clone()
    expected = [*model(original), original]
    actual = [*runner(given), given]
    for got, wanted in zip(actual, expected, strict=True):
        scale = max(1, float(wanted.double().nan_to_num(0, 0, 0).abs().max()))
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True, check_stride=False)
    if in_memory:
        assert list(map(strides, actual)) == list(map(strides, expected))
        assert sharing(actual) == sharing(expected)
    for got in actual:  # whatever the caller does to a result, the next call must not show it
        got.untyped_storage().fill_(127)


def reloaded(save, load, value):
    file = io.BytesIO()
    save(value, file)
    file.seek(0)
    return load(file)


def runners(rng, model, source, example, counts, boost):
    """Each with its name. The slower kinds take a share of the models, which `boost` multiplies."""
    fast = torch_ext.optimize(model, (example.clone(),))
    if rng.random() > 0.15:
        vars(fast).pop("_original", None)  # it then refuses other paths, and does not capture them
    yield "optimize", fast
    is_whole = fast.report.startswith("The model runs as one graph")
    counts["whole"] += is_whole
    is_scriptable = HAS_TORCHSCRIPT and "view(torch.int32)" not in source  # it has no such operator
    if is_whole and rng.random() < 0.5 and is_scriptable:
        yield "TorchScript", reloaded(torch.jit.save, torch.jit.load, torch.jit.script(fast))
    if is_whole:
        yield "pickle", pickle.loads(pickle.dumps(fast))
    if is_whole and rng.random() < 0.02 * boost:
        yield "export", reloaded(torch.export.save, torch.export.load, torch.export.export(fast, (example,))).module()
    if rng.random() < 0.25:  # most users take this form
        yield "in place", torch_ext.optimize(copy.deepcopy(model), inplace=True)
    if rng.random() < 0.05 * boost:
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield "backend", torch.compile(model, backend="torch_ext")
        counts["backend left a graph"] += any("stays in PyTorch" in str(warning.message) for warning in caught)


def lies_like(model, x, example):
    """PyTorch picks other layouts at some sizes, such as 1. We promise those that it picks for the example."""
    batch = torch.cat([example, example]) if len(example) == 1 else example
    try:
        results = [[*model(given), given] for given in (x.clone(), example.clone(), batch.clone())]
        others = [*model(given := example + 1), given]
    except (RuntimeError, IndexError, ValueError):
        return False
    for other, *tensors in zip(others, *results, strict=True):
        # A trace may fix a batch of one, and then what follows from sizes alone is constant too.
        is_constant = torch.equal(tensors[1], other if len(example) == 1 else tensors[2])
        if tensors[1].untyped_storage().nbytes() > tensors[1].nbytes and is_constant:
            return False  # a part of a constant comes back as a dense copy
        if len({tensor.dim() for tensor in tensors}) > 1:
            return False
        for a, b in itertools.combinations(range(tensors[0].dim()), 2):
            outer = {each.stride(a) > each.stride(b) for each in tensors if each.size(a) > 1 and each.size(b) > 1}
            if len(outer) > 1 or (outer and min(tensors[2].size(a), tensors[2].size(b)) == 1):
                return False
    return sharing(results[0]) == sharing(results[1]) == sharing(results[2])


@torch.no_grad()
def run_model(seed, counts, boost=1):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs = random_inputs(rng)
    model, source = random_model(rng, inputs)
    example, tolerance = inputs[0], 3e-2 if "bfloat16" in source else 2e-4
    flipped = torch.contiguous_format if not example.is_contiguous() else torch.channels_last
    strangers = [example.contiguous(memory_format=flipped), rng.choice([example.double(), (example * 9).abs().byte()])]
    name, x = "capture", example
    try:
        for name, runner in runners(rng, model, source, example, counts, boost):
            counts[name] += 1
            for x in (
                [example, example] if name == "export" else [example, *inputs, *strangers[: 2 * (name != "backend")]]
            ):
                is_strange = any(x is other for other in strangers)
                try:
                    model(x.clone())
                except (RuntimeError, IndexError, ValueError):
                    continue
                try:
                    drops_batch = ".squeeze()" in source and 1 in (len(x), len(example))  # the rank is then another
                    compare(
                        runner, model, x, tolerance, not (is_strange or drops_batch) and lies_like(model, x, example)
                    )
                except RuntimeError as error:
                    may_refuse = x is not example and name not in ("backend", "in place")
                    if not may_refuse or not (x.dtype != example.dtype or "was optimized for" in str(error)):
                        raise
                    counts["refused calls"] += 1
                counts["calls"] += 1
    except Exception as error:
        where = f"{x.dtype} {list(x.shape)} {x.stride()}, after an example of {list(example.shape)} {example.stride()}"
        raise AssertionError(f"seed {seed} failed in {name}, on {where}:\n{source}{model}") from error


def main(count=20_000, first=0):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    counts = Counter()
    for seed in range(first, first + count):
        counts["models"] += 1
        try:
            run_model(seed, counts)
        except AssertionError as error:
            counts["failed"] += 1
            print(error, *traceback.format_exception(error.__cause__, limit=-2), sep="\n", flush=True)
        if counts["models"] % 100 == 0 or counts["models"] == count:
            print(dict(counts), flush=True)
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
