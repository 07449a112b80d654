import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from support import ROOT, assert_near, reference_conv

from torch_ext import distributed


def launch(launcher, scenario):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [part.format(port=port) for part in launcher]
    result = subprocess.run(
        [*command, ROOT / "tests/ranks.py", scenario], env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.count("passed")


def torchrun(ranks):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        "--master-port={port}",
    ]


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_torchrun(ranks):
    assert launch(torchrun(ranks), "all") == ranks


def test_a_dead_rank_gives_the_others_an_error():
    assert launch(torchrun(3), "death") == 2


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun():
    assert launch(["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable], "all") == 2


def test_without_a_process_group_it_is_a_plain_convolution():
    x, w = torch.randn(3, 2, 6, 6), torch.randn(4, 2, 3, 3)
    assert_near(distributed.conv2d(x, w), reference_conv(x, w))
