"""Finds objects in a photograph with DETR, before and after one line: `python examples/detect.py [image]`."""

import sys

import skimage.data
import transformers
from _timing import timed
from PIL import Image

import torch_ext

image = sys.argv[1] if len(sys.argv) > 1 else Image.fromarray(skimage.data.chelsea())
detect = transformers.pipeline("object-detection", "facebook/detr-resnet-50")
_, before = timed(lambda: detect(image))

torch_ext.optimize(detect.model, inplace=True)

objects, after = timed(lambda: detect(image))
for each in objects:
    print(f"{each['score']:.1%} {each['label']} at {list(each['box'].values())}")
print(f"{before:.0f} ms in PyTorch, {after:.0f} ms with torch_ext")
print(*torch_ext.report(detect.model).splitlines()[:3], sep="\n")
