"""Streams an answer from a small language model, with and without torch_ext: `python examples/chat.py [question]`."""

import argparse
import time
from typing import Any

import transformers

import torch_ext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(model: Any, prompt: Any, streamer: Any = None, most_tokens: int = 96) -> float:
    """Returns the tokens a second."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=most_tokens, do_sample=False, streamer=streamer)
    return (tokens.size(1) - prompt["input_ids"].size(1)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--int8", action="store_true", help="rounds the weights to 8 bits")
    options = parser.parse_args()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    chat = [{"role": "user", "content": options.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    answer(model, prompt, most_tokens=4)  # loads the weights
    print(f"PyTorch: {answer(model, prompt, streamer):.0f} tokens a second\n")
    torch_ext.optimize(model, inplace=True, precision="int8" if options.int8 else "float32")
    answer(model, prompt, most_tokens=4)  # compiles the model
    print(f"torch_ext: {answer(model, prompt, streamer):.0f} tokens a second")


if __name__ == "__main__":
    main()
