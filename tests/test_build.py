"""The build obeys its environment variables."""

import os
import subprocess
import sys

import pytest
from support import ROOT

import setup

# It stands for the compiler, and notes how many of its kind are running.
COUNTER = """#!/bin/sh
case "$*" in *" -c "*) ;; *) exec c++ "$@" ;; esac
mkdir "{folder}/$$"; sleep 0.05; ls "{folder}" | wc -l >> "{folder}.log"; rmdir "{folder}/$$"
while [ "$1" != -o ]; do shift; done; : > "$2"
"""


def test_a_misspelt_target_is_an_error(monkeypatch):
    monkeypatch.setenv("TORCH_EXT_TARGETS", "avx2, neon")
    assert list(setup.target_flags("x86_64")) == ["generic", "avx2"]
    monkeypatch.setenv("TORCH_EXT_TARGETS", "avx2,avx521")
    with pytest.raises(ValueError, match=r"names avx521, but the choices are .*avx512"):
        setup.target_flags()


def test_max_jobs_bounds_all_compilers_together(tmp_path):
    (running := tmp_path / "running").mkdir()
    (compiler := tmp_path / "g++").write_text(COUNTER.format(folder=running))
    compiler.chmod(0o755)
    settings = {"CXX": str(compiler), "MAX_JOBS": "3", "TORCH_EXT_BUILD_DIR": str(tmp_path / "objects")}
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", tmp_path / "lib"]
    subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, check=False)
    counts = list(map(int, running.with_suffix(".log").read_text().split()))
    assert len(counts) > 50 and max(counts) == 3
