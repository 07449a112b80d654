"""Prints what a bug report or a benchmark needs to know about this installation."""

import platform

import torch

import torch_ext
from torch_ext._library import LIBRARY_PATH, native

if __name__ == "__main__":
    print(f"torch_ext {torch_ext.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"targets:  {' '.join(native.targets())}")
    print(f"in use:   {native.target()}")
    print(f"threads:  {torch.get_num_threads()}")
    print(f"strict:   {'on' if native.is_strict() else 'off'}")
    print(f"library:  {LIBRARY_PATH}")
