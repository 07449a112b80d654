"""Random programs of the operators between layers, each with the values that PyTorch gives."""

import torch
import torch.nn.functional as F
from support import ops

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.float32, torch.float32, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
REAL_FUNCTIONS = {
    "{a},{b},add": torch.add,
    "{a},{b},abs,1.0,add,divide": lambda a, b: a / (b.abs() + 1),
    "{a},{b},maximum,{a},minimum": lambda a, b: a.maximum(b).minimum(a),
    "{a},tanh:0:0,exp,{b},abs,1.0,add,log,subtract": lambda a, b: a.tanh().exp() - (b.abs() + 1).log(),
    "{a},tanh:0:0,sin,{b},tanh:0:0,cos,multiply": lambda a, b: a.tanh().sin() * b.tanh().cos(),
    "{a},abs,1.0,add,sqrt,{b},erf,power": lambda a, b: (a.abs() + 1).sqrt() ** b.erf(),
    "{a},floor,{b},round,negate,add": lambda a, b: a.floor() - b.round(),
    "{a},{b},less,{a},0.5,where": lambda a, b: torch.where(a < b, a, 0.5),
}
INTEGER_FUNCTIONS = {
    "{a},{b},multiply,7,remainder": lambda a, b: a * b % 7,
    "{a},{b},abs,1,add,floor_divide": lambda a, b: a // (b.abs() + 1),
    "{a},{b},less_equal,{a},{b},not_equal,minimum,integer": lambda a, b: (a < b).long(),
}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def lane(tensor, wanted):
    return (
        ""
        if wanted == ("real" if tensor.is_floating_point() else "truth" if tensor.dtype == torch.bool else "integer")
        else f",{wanted}"
    )


class RandomGlue:
    """Values are small multiples of a quarter, and so exact in every dtype, but for those in `inexact`."""

    def __init__(self, rng):
        self.rng, self.lines, self.values, self.inexact = rng, [], [], set()
        self.inputs, self.weights = [], []
        sizes = [rng.choice([1, 2, 3, 5, 9, 18]) for _ in range(rng.randint(1, 4))]
        if len(sizes) < 3 and rng.random() < 0.3:  # longer than a tile's row
            sizes[rng.randrange(len(sizes))] = rng.choice([70, 150, 400])
        self.given(sizes, rng.choice(DTYPES), False)
        steps = [self.view, self.view, self.reshape, self.concat, self.pad, self.expression, self.gather, self.reduce]
        for _ in range(rng.randint(1, 7)):
            usable = [
                at
                for at, x in enumerate(self.values)
                if 0 < x.dim() < 6 and 0 < x.numel() < 9000 and at not in self.inexact
            ]
            rng.choice([*steps, self.index_copy, self.multiply, self.experts, self.attend_to_spans, self.grid_sample])(
                rng.choice([*usable[-1:], rng.choice([0, *usable])])
            )

    def given(self, sizes, dtype, is_constant=None, values=None):
        """An input or a constant, with its dimensions in any order and perhaps with gaps."""
        rng = self.rng
        if values is None:
            values = torch.randint(-8 * dtype.is_signed, 9, sizes) / (4 if dtype in FLOATS else 1)
        order, step = rng.sample(range(len(sizes)), len(sizes)), rng.choice([1, 1, 2])
        room = torch.zeros([*(sizes[dim] for dim in order), step], dtype=dtype)[..., 0]
        x = room.permute([order.index(dim) for dim in range(len(sizes))]).copy_(values)
        is_constant = rng.random() < 0.5 if is_constant is None else is_constant
        (self.weights if is_constant else self.inputs).append(x)
        return self.add("constant" if is_constant else "input", x)

    def add(self, line, *values, exact=True):
        self.lines.append(line)
        self.values += values
        self.inexact |= set() if exact else {len(self.values) - 1}
        return len(self.values) - 1

    def view(self, at):
        rng, x = self.rng, self.values[at]
        axis, kind = rng.randrange(-x.dim(), x.dim()), rng.randrange(4)
        if kind == 0:
            order = rng.sample(range(x.dim()), x.dim())
            self.add(f"permute inputs=%{at} order={','.join(map(str, order))}", x.permute(order))
        elif kind == 1:
            start, end, step = rng.randint(-6, 3), rng.randint(-2, 20), rng.randint(1, 3)
            self.add(
                f"slice inputs=%{at} axis={axis} start={start} end={end} step={step}",
                torch.ops.aten.slice(x, axis, start, end, step),
            )
        elif kind == 2:
            index = rng.randrange(-x.size(axis), x.size(axis))
            self.add(f"select inputs=%{at} axis={axis} index={index}", x.select(axis, index))
        else:
            shape = [2, *(3 if size == 1 else -1 for size in x.shape)]
            self.add(f"expand inputs=%{at} shape={','.join(map(str, shape))}", x.expand(shape))

    def reshape(self, at):
        x = self.values[at]
        axis = self.rng.randrange(x.dim())
        count = self.rng.randint(1, x.dim() - axis)
        y = x.reshape(*x.shape[:axis], -1, x.size(axis), *x.shape[axis + count :])
        self.add(f"reshape inputs=%{at} axis={axis} count={count} shape=-1,%{at}.{axis}", y)

    def concat(self, at):
        x = self.values[at]
        axis, sizes = self.rng.randrange(x.dim()), list(x.shape)
        sizes[axis] = self.rng.randint(0, 4)
        parts = self.rng.choices([at, self.given(sizes, x.dtype)], k=self.rng.randint(1, 3))
        self.add(
            f"concat inputs={','.join(f'%{part}' for part in parts)} axis={axis}",
            torch.cat([self.values[part] for part in parts], axis),
        )

    def pad(self, at):
        x = self.values[at]
        amounts = [
            self.rng.randint(-(size // 3), 2) for size in x.shape[::-1][: self.rng.randint(1, 3)] for _ in range(2)
        ]
        filler = self.given([], x.dtype)
        self.add(
            f"pad inputs=%{at},%{filler} padding={','.join(map(str, amounts))}",
            F.pad(x, amounts, value=self.values[filler].item()),
        )

    def expression(self, at):
        rng, x = self.rng, self.values[at]
        other = self.given(
            [rng.choice([1, size, size]) for size in x.shape[rng.randint(0, x.dim()) :]], rng.choice(DTYPES)
        )
        wanted, dtype, functions = rng.choice(
            [("real", torch.float32, REAL_FUNCTIONS), ("integer", torch.int64, INTEGER_FUNCTIONS)]
        )
        text, y = rng.choice(list(functions)), self.values[other]
        result = functions[text](x.to(dtype), y.to(dtype))
        text = text.format(a=f"%{at}{lane(x, wanted)}", b=f"%{other}{lane(y, wanted)}")
        self.add(
            f"elementwise expression={text} dtype={name_of(dtype)}",
            result,
            exact="1.0" not in text and "tanh" not in text,
        )

    def gather(self, at):
        rng, x = self.rng, self.values[at]
        axis, indices = rng.randrange(x.dim()), []
        for size in x.shape[axis : axis + rng.randint(1, 2)]:
            sizes = rng.choice([[], [4], [3, 1], [3, 4]])
            indices.append(
                self.given(sizes, rng.choice([torch.int64, torch.int32]), values=torch.randint(-size, size, sizes))
            )
        if rng.random() < 0.2:
            indices = [self.add(f"arange start=0 end=%{at}.{axis} step=2", torch.arange(0, x.size(axis), 2))]
        y = torch.ops.aten.index(x, [None] * axis + [self.values[each].long() for each in indices])
        self.add(
            f"gather inputs=%{at} indices={','.join(f'%{each}' for each in indices)} axis={axis} out_of_range=wraps", y
        )

    def index_copy(self, at):
        rng, x = self.rng, self.values[at]
        axis, sizes = rng.randrange(x.dim()), list(x.shape)
        places = torch.tensor(rng.sample(range(sizes[axis]), rng.randint(0, min(3, sizes[axis]))), dtype=torch.int64)
        sizes[axis], wraps = len(places), rng.randrange(2)
        source = self.given(sizes, x.dtype)
        indices = self.given([len(places)], torch.int64, values=places - wraps * x.size(axis))
        line = f"index_copy inputs=%{at},%{source} indices=%{indices} axis={axis} wraps={wraps}"
        self.add(line, x.index_copy(axis, places, self.values[source]))

    def reduce(self, at):
        x = self.values[at]
        if x.dtype not in (torch.float32, torch.int64):
            return
        axis = self.rng.randrange(x.dim())
        function = self.rng.choice(["sum", "sum_of_squares", "max", "min", "cumsum", "mean"])
        line, count = f"reduce inputs=%{at} axis={axis} function={function}", self.rng.randint(1, x.dim() - axis)
        if function == "cumsum":
            self.add(line, x.cumsum(axis))
        elif function in ("max", "min") and count == 1:
            self.add(f"{line} indices=1", *getattr(x, function)(axis, True))
        elif function == "sum_of_squares":
            self.add(f"{line} count={count}", (x * x).sum(list(range(axis, axis + count)), True), exact=False)
        elif function != "mean" or x.is_floating_point():
            reduction = getattr(x, {"max": "amax", "min": "amin"}.get(function, function))
            self.add(
                f"{line} count={count}", reduction(list(range(axis, axis + count)), True), exact=function != "mean"
            )

    def multiply(self, at):
        rng, x = self.rng, self.values[at]
        if x.dtype != torch.float32:
            return
        if x.dim() > 1 and rng.random() < 0.5:
            other = self.given([*(rng.choice([1, size]) for size in x.shape[:-2]), x.size(-1), 7], x.dtype)
            self.add(f"matmul inputs=%{at},%{other}", x @ self.values[other], exact=False)
        else:
            weight = self.given([rng.choice([1, 7, 50]), x.size(-1)], rng.choice(FLOATS), True)
            line = f"linear inputs=%{at} weight=%{weight} unpacked={rng.randrange(2)}"
            self.add(line, x @ self.values[weight].float().T, exact=False)

    def experts(self, at):
        x = self.values[at]
        if x.dtype != torch.float32 or x.dim() != 2:
            return
        weight = self.given([3, x.size(1), self.rng.choice([1, 7, 50])], self.rng.choice(FLOATS), True)
        bounds = [0, *sorted(self.rng.choices(range(len(x) + 1), k=3))]
        y = torch.zeros(len(x), self.values[weight].size(2))
        for matrix, start, end in zip(self.values[weight], bounds, bounds[1:], strict=False):
            y[start:end] = x[start:end] @ matrix.float()
        ends = self.given([3], torch.int32, values=torch.tensor(bounds[1:]))
        self.add(f"grouped_linear inputs=%{at} weight=%{weight} ends=%{ends}", y, exact=False)

    def grid_sample(self, at):
        rng, x = self.rng, self.values[at]
        if x.dtype != torch.float32 or x.dim() != 4:
            x = self.values[at := self.given([2, rng.choice([1, 8, 37]), rng.randint(1, 6), 5], torch.float32)]
        sizes, mode, corners = [len(x), rng.randint(1, 4), 7, 2], rng.choice(["zeros", "border"]), rng.randrange(2)
        grid = self.given(sizes, torch.float32, values=torch.randint(-24, 25, sizes) / 16)
        y = F.grid_sample(x, self.values[grid], padding_mode=mode, align_corners=bool(corners))
        self.add(f"grid_sample inputs=%{at},%{grid} padding_mode={mode} align_corners={corners}", y, exact=False)

    def attend_to_spans(self, _):
        rng, length, packs_queries = self.rng, self.rng.choice([3, 12, 60]), self.rng.randrange(2)
        spans, rows = [], 0
        for first in rng.choices(range(length), k=rng.randint(1, 3)):
            spans.append([rows, first, rng.randint(1, length - first)])
            rows += spans[-1][2]
        queries = [1, 2, rows, 5] if packs_queries else [len(spans), 2, 1, 5]
        operands = [self.given(sizes, torch.float32) for sizes in (queries, [1, 1, rows, 5], [1, 1, rows, 5])]
        mask = self.given([len(spans), 1, length if packs_queries else 1, length], torch.float32)
        (q, k, v), parts = (self.values[at] for at in operands), []
        for sample, (row, first, count) in enumerate(spans):
            own, seen = slice(row, row + count), slice(first, first + count)
            query, terms = q[0, :, own] if packs_queries else q[sample], self.values[mask][sample, :, :, seen]
            scores = query @ k[0, :, own].mT / 4 + (terms[:, seen] if packs_queries else terms)
            parts.append((scores.softmax(-1) @ v[0, :, own])[None])
        given = self.given([len(spans), 3], torch.int64, values=torch.tensor(spans))
        fields = f"mask=%{mask} spans=%{given} packed_queries={packs_queries} factor=0.25"
        inputs = ",".join(f"%{at}" for at in operands)
        self.add(f"attention inputs={inputs} {fields}", torch.cat(parts, 2 * packs_queries), exact=False)

    def text(self, outputs):
        lines = [f"output inputs=%{at}" + f" order={','.join(map(str, order))}" * bool(order) for at, order in outputs]
        return "\n".join(["torch_ext program 3", *self.lines, *lines])

    def whole_text(self):
        return self.text([(at, []) for at in range(len(self.values))])


def check_random_glue(rng):
    program = RandomGlue(rng)
    chosen = [len(program.values) - 1, *rng.choices(range(len(program.values)), k=rng.choice([0, 0, 1, 3]))]
    outputs = [(at, rng.sample(range(program.values[at].dim()), program.values[at].dim())) for at in chosen]
    text = program.text(outputs)
    for result, (at, order) in zip(ops.run_program(text, program.inputs, program.weights), outputs, strict=True):
        tolerance = 1e-5 if at in program.inexact else 0
        torch.testing.assert_close(
            result, program.values[at], rtol=tolerance, atol=tolerance, msg=lambda error: f"{error}\n{text}"
        )
        assert result.permute(order).is_contiguous()
