from collections import Counter

import torch


def report(model: torch.nn.Module) -> str:
    """Says how much of a model runs on torch_ext, what is left to PyTorch and why, and what you can do about it.

    Args:
        model: Any result of `optimize` or `quantize`. In place, the report covers the calls that it has had so far.

    Returns:
        Text. Its first three lines give the share of all work on our kernels, the costliest of the rest, and the calls
        that fell back to PyTorch. Then come advice, and each graph's layers.

    Raises:
        TypeError: The model is no `torch.nn.Module`.
        ValueError: It is no result of `optimize` or `quantize`, or has been restored.

    Example:
        >>> fast = torch_ext.optimize(torch.nn.Linear(8, 4).eval(), (torch.randn(2, 8),))
        >>> text = torch_ext.report(fast)
    """
    from torch_ext._frontend.copying import ACCELERATOR
    from torch_ext._runtime.advice import advice_for

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"report: the model must be a torch.nn.Module, got {type(model).__name__}")
    fallbacks: Counter[str] = Counter()
    if accelerator := next((vars(each)[ACCELERATOR] for each in model.modules() if ACCELERATOR in vars(each)), None):
        statistics = accelerator.statistics.in_use()
        headline, fallbacks, details = statistics.headline(), statistics.fallbacks, statistics.details()
    elif isinstance(details := getattr(model, "report", None), str):
        unknown = "The share on torch_ext was not stored with this model.\nCostliest in PyTorch: see torch_ext.profile."
        headline = getattr(model, "_report_headline", unknown)
        for module in model.modules():
            fallbacks.update(vars(module).get("_fallbacks", {}))
        if any("_refitted" in vars(module) for module in model.modules()):
            details += "\nA state_dict has since brought another graph: see torch_ext.profile."
    else:
        raise ValueError("report: this model is no result of optimize or quantize, or has been restored")
    calls = "; ".join(f"{count} x {cause}" for cause, count in fallbacks.most_common())
    reasons = [line for line in details.splitlines() if "stays in Python" in line or "failed their guard" in line]
    advice = advice_for([headline, *fallbacks, *reasons])
    return "\n".join([headline, f"Calls that fell back at run time: {calls or 'none'}.", *advice, "", details])
