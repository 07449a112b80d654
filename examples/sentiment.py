"""Classifies sentences with DistilBERT, before and after one line: `python examples/sentiment.py [sentence ...]`."""

import sys

import transformers
from _timing import timed

import torch_ext

sentences = sys.argv[1:] or ["A quiet and moving film.", "I have seldom been so bored for so long, and I left early."]
classify = transformers.pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
_, before = timed(lambda: classify(sentences))

torch_ext.optimize(classify.model, inplace=True)

answers, after = timed(lambda: classify(sentences))
for sentence, answer in zip(sentences, answers, strict=True):
    print(f"{answer['score']:.1%} {answer['label']}: {sentence}")
print(f"{before:.0f} ms in PyTorch, {after:.0f} ms with torch_ext")
