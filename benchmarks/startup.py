"""What a new process pays to serve its first requests, above the same process in eager PyTorch.

Each measurement is a process of its own. The first one with torch_ext finds an empty cache, and the next its entries.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import torch_ext
from benchmarks import report

MODELS = {
    "FacebookAI/roberta-base": "AutoModel",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}
REQUESTS = ((1, 12, 0), (2, 30, 7), (3, 21, 4), (1, 47, 0), (2, 9, 0))  # batch, length, and padding of the last row
NEW_TOKENS = 4


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def serve(name: str, optimizes: bool) -> dict[str, Any]:
    import transformers

    model = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32)
    start = time.perf_counter()
    if optimizes:
        torch_ext.optimize(model, inplace=True)
    for batch, length, padding in REQUESTS:
        ids, mask = torch.randint(10, 9000, (batch, length)), torch.ones(batch, length, dtype=torch.long)
        mask[-1, :padding] = 0
        with torch.no_grad():
            if model.can_generate():
                model.generate(ids, attention_mask=mask, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
            else:
                model(ids, attention_mask=mask)
    seconds, weights = time.perf_counter() - start, sum(each.nbytes for each in model.parameters()) / 1e6
    return {"seconds": seconds, "megabytes": resident_megabytes(), "weights": weights}


def in_a_new_process(name: str, contender: str, cache: str) -> dict[str, Any]:
    command = [sys.executable, "-m", __spec__.name, name, contender]
    done = subprocess.run(command, env=os.environ | {"TORCH_EXT_CACHE_DIR": cache}, capture_output=True, check=True)
    return json.loads(done.stdout)


def main() -> None:
    rows = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as cache:
            in_a_new_process(name, "eager", cache)  # downloads the model, and reads it into the page cache
            eager, *ours = (in_a_new_process(name, each, cache) for each in ("eager", "ours", "ours"))
        seconds = [f"{each['seconds'] - eager['seconds']:.1f} s" for each in ours]
        memory = " and ".join(f"{each['megabytes'] - eager['megabytes']:.0f}" for each in ours)
        rows.append([name.partition("/")[2], *seconds, f"{memory} MB", f"{eager['weights']:.0f} MB"])
        print(*rows[-1], sep="; ", flush=True)
    report.save(report.RESULTS / "startup", rows=rows)


if __name__ == "__main__":
    print(json.dumps(serve(sys.argv[1], sys.argv[2] == "ours"))) if sys.argv[1:] else main()
