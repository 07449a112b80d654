"""The peers of transformers' `generate`. Each takes prompts, a count of new tokens and a count of beams."""

import ctypes
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Generate = Callable[[Tensor, int, int], list[int]]  # gives the first sequence's new tokens


def ctranslate2(name: str, model: Any, compute_type: str, start: list[int]) -> Generate:
    """`start` is what the decoder of a speech model begins with."""
    import ctranslate2 as peer
    import transformers

    tokenizer, whisper = transformers.AutoTokenizer.from_pretrained(name), model.config.model_type == "whisper"
    kind = peer.models.Whisper if whisper else peer.Translator if model.config.is_encoder_decoder else peer.Generator
    with tempfile.TemporaryDirectory() as folder:
        peer.converters.TransformersConverter(name).convert(folder, force=True)
        runner = kind(folder, compute_type=compute_type, intra_threads=torch.get_num_threads())

    def generate(prompts: Tensor, count: int, beams: int) -> list[int]:
        if whisper:
            features, never = peer.StorageView.from_array(prompts.numpy()), [-1, tokenizer.eos_token_id]
            options = {"beam_size": beams, "max_length": max(2 * count, len(start) + count), "suppress_tokens": never}
            return runner.generate(features, [start] * len(prompts), **options)[0].sequences_ids[0]
        words = [tokenizer.convert_ids_to_tokens(row) for row in prompts.tolist()]
        if kind is peer.Translator:
            results = runner.translate_batch(
                words, beam_size=beams, min_decoding_length=count, max_decoding_length=count
            )
            return tokenizer.convert_tokens_to_ids(results[0].hypotheses[0])
        options = {"beam_size": beams, "min_length": count, "max_length": count, "include_prompt_in_result": False}
        return runner.generate_batch(words, **options)[0].sequences_ids[0]

    return generate


def _write_gguf(model: Any, path: Path, kind: str) -> None:
    """Of a Llama, with no vocabulary."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names, stored = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType[kind],
    )
    for name, parameter in model.named_parameters():
        weight, new_name = parameter.float(), names.get_name(name, try_suffixes=[".weight"])
        if "q_proj" in name or "k_proj" in name:  # it rotates adjacent pairs, and not the halves of a head
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.dim() == 1:
            writer.add_tensor(new_name, weight.numpy())
        else:
            writer.add_tensor(new_name, gguf.quantize(weight.numpy(), stored), raw_dtype=stored)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def llama_cpp(model: Any, kind: str) -> Generate:
    """For one greedy sequence."""
    import llama_cpp as peer

    peer._logger.set_verbose(False)
    peer.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, path := Path(folder) / "model.gguf", kind)
        loaded = peer.llama_model_load_from_file(bytes(path), peer.llama_model_default_params())
    options = peer.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 1024, *[torch.get_num_threads()] * 2
    context = peer.llama_init_from_model(loaded, options)

    def generate(prompts: Tensor, count: int, _: int) -> list[int]:
        peer.llama_memory_clear(peer.llama_get_memory(context), False)
        pending, made = prompts[0].tolist(), []
        for _ in range(count):
            tokens = (ctypes.c_int32 * len(pending))(*pending)
            if peer.llama_decode(context, peer.llama_batch_get_one(tokens, len(pending))):
                raise RuntimeError("llama.cpp could not decode")
            pending = [
                int(np.ctypeslib.as_array(peer.llama_get_logits_ith(context, -1), [model.config.vocab_size]).argmax())
            ]
            made += pending
        return made

    return generate
