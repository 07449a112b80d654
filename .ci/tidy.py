"""Runs clang-tidy on every C++ source, with the flags that it is built with."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
import setup


def tidy(source: Path, flags: str) -> bool:
    command = ["clang-tidy", "--quiet", str(source), "--", *setup.FLAGS, *shlex.split(flags)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    # One target for each simd header. The others compile the same text.
    os.environ["TORCH_EXT_TARGETS"] = "sse,avx2_vnni,avx512,amx"
    groups = [*setup.core_groups().values(), setup.bindings(), setup.Group([*Path("tests/core").glob("*.cpp")], "")]
    sources = {source: group.flags for group in groups for source in group.sources}
    sources[Path("examples/cpp/run_model.cpp")] = setup.bindings().flags
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(0 if all(list(pool.map(tidy, sources, sources.values()))) else 1)
