"""Capture changes settings of the whole process. Captures therefore take turns, and put everything back."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator

import torch
from torch._dynamo.convert_frame import compile_lock  # Dynamo changes the same settings

__all__ = ["compile_lock"]


def _unlock_in_child() -> None:
    if not compile_lock._is_owned():  # type: ignore[attr-defined]
        compile_lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_unlock_in_child)


@contextlib.contextmanager
def for_inference() -> Iterator[None]:
    """These three belong to the thread."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


@contextlib.contextmanager
def our_turn() -> Iterator[None]:
    with compile_lock, for_inference():
        yield


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed export prints pages of partial graph. The report gives its reason instead."""
    logger = logging.getLogger("torch")
    loggers = [
        logger,
        *(logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith("torch.")),
    ]
    levels = [each.level for each in loggers]
    for each in loggers:
        each.level = logging.CRITICAL
    logger.setLevel(logging.CRITICAL)  # clears the caches of all, which is slow
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.level = level
        logger.setLevel(levels[0])
