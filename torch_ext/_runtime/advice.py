"""What a user can do about each cause of a fallback or of a new capture."""

import re
from collections.abc import Iterable

_ADVICE = {
    "training mode": "Call model.eval().",
    "has hooks|hooks on all": "Remove the hooks that you no longer need.",
    "under autocast": 'Leave autocast off, and try precision="int16" or a bfloat16 model.',
    "gradients are on|grad mode": "Make every call under torch.no_grad() or torch.inference_mode().",
    "captured \\d+ times": "Keep what the guards below name the same in each call, or pass it as a tensor.",
    "on the values|[Dd]ata.dependent": "Move branches on a tensor's values out of forward, or use torch.where.",
    "float64": "Convert the model and its inputs to float32.",
    "changed since calibration": "Call quantize again.",
    "captured anew|optimized for": "Optimize the model with inplace=True, which takes any input.",
    "no kernel for it|cannot trace": "Run torch_ext.profile to see how much time is left in PyTorch.",
}


def advice_for(causes: Iterable[str]) -> list[str]:
    text = "\n".join(causes)
    return [f"What to do: {advice}" for pattern, advice in _ADVICE.items() if re.search(pattern, text)]
