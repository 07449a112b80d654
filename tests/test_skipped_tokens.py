"""Tokens that cannot reach an output are not computed, and the outputs stay eager's."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from networks import assert_same_behaviour
from support import scripted
from torch import nn

from torch_ext import optimize
from torch_ext._library import native

pytestmark = pytest.mark.usefixtures("no_grad")
WIDTH = 32
MASKS = {
    "bool": lambda keep: keep[:, None, None, :],
    "lowest": lambda keep: (1 - keep[:, None, None, :].float()) * torch.finfo(torch.float32).min,
    "soft": lambda keep: (1 - keep[:, None, None, :].float()) * -4,
    "causal": lambda keep: keep[:, None, None, :] & torch.ones(keep.size(1), keep.size(1)).tril().bool(),
}
READS = {"first": lambda x: x[:, 0], "last": lambda x: x[:, -1:], "third": lambda x: x[:, 2], "all": lambda x: x}


class Block(nn.Module):
    def __init__(self, decomposed):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.decomposed = decomposed

    def forward(self, x, mask, phase):
        q, k, v = self.qkv(self.norm(x)).view(*x.shape[:2], 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        q, k = (each * phase.cos() + torch.cat([-each[..., 8:], each[..., :8]], -1) * phase.sin() for each in (q, k))
        y = (q @ k.mT / 4 + mask).softmax(-1) @ v if self.decomposed else F.scaled_dot_product_attention(q, k, v, mask)
        return x + F.gelu(self.out(y.transpose(1, 2).flatten(2)))


class Encoder(nn.Module):
    def __init__(self, mask="bool", read="first", decomposed=False):
        super().__init__()
        self.embedding, self.head, self.mask, self.read = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 3), mask, read
        self.blocks = nn.ModuleList(Block(decomposed) for _ in range(3))

    def forward(self, ids, keep):
        x, mask, phase = self.embedding(ids), MASKS[self.mask](keep), torch.arange(ids.size(1))[:, None] * 0.3
        for block in self.blocks:
            x = block(x, mask, phase)
        return self.head(READS[self.read](x))


def batches():
    """Padded on the right, on the left, with holes, not at all, and with a sample that is all padding."""
    places, lengths = torch.arange(60), torch.tensor([[60], [3], [11], [9]])
    empty = places < torch.tensor([[0], [20]])
    for keep in (places < lengths, places >= 60 - lengths, torch.rand(3, 17) > 0.7, torch.ones(1, 5) > 0, empty):
        yield torch.randint(50, keep.shape), keep


def rows_multiplied(model, *args, **kwargs):
    native.start_timing()
    model(*args, **kwargs)
    return [torch.Size(stage.result[:-1]).numel() for stage in native.stop_timing() if "linear" in stage.kind]


@pytest.mark.parametrize(
    ("mask", "read", "decomposed", "inplace"),
    [
        ("bool", "first", False, False),
        ("lowest", "third", True, True),
        ("soft", "first", False, True),
        ("causal", "last", False, True),
        ("bool", "all", False, True),
    ],
)
def test_any_padding_gives_eagers_outputs(mask, read, decomposed, inplace):
    plain, example = Encoder(mask, read, decomposed).eval(), next(batches())
    fast = optimize(copy.deepcopy(plain), example, inplace=inplace)
    for batch in batches():
        assert_same_behaviour(fast, plain, *batch)
    rows = rows_multiplied(fast, *example)
    assert rows[-2] == (240 if read == "all" else 4)
    assert rows[1] == (240 if read == "all" or mask == "soft" else 83 if mask != "causal" else 240)


def test_a_copy_that_skips_padding_is_scripted_and_exported():
    plain, example = Encoder().eval(), next(batches())
    fast = optimize(plain, example)
    free = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * 2
    for runner in (*scripted(fast), torch.export.export(fast, example, dynamic_shapes=free).module()):
        for ids, keep in batches():
            if len(ids) > 1:
                assert_same_behaviour(runner, plain, ids, keep)


def test_what_raises_in_eager_still_raises():
    ids, keep = next(batches())
    fast = optimize(Encoder(read="third").eval(), (ids, keep))
    with pytest.raises(IndexError):
        fast(ids.masked_fill(~keep, 50), keep)
    with pytest.raises((IndexError, RuntimeError)):
        fast(ids[:, :2], keep[:, :2])


@pytest.mark.parametrize("precision", ["float32", pytest.param("int8", marks=pytest.mark.slow)])
def test_a_reranker_computes_only_real_tokens(precision):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["max_position_embeddings"] = 64  # a large table would be int8, and have a linear layer that rotates it back
    plain = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    fast, (ids, keep) = optimize(copy.deepcopy(plain), inplace=True, precision=precision), next(batches())
    assert_same_behaviour(
        fast, plain, ids, attention_mask=keep.long(), tolerance=1e-5 if precision == "float32" else 0.1
    )
    assert set(rows_multiplied(fast, ids, attention_mask=keep.long())) == {83, 4}
