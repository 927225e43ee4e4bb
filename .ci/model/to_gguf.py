"""Writes a SmolLM2 checkpoint as GGUF: to_gguf.py FOLDER OUTPUT.

llama.cpp's general converter would need PyTorch.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the checkpoint's bfloat16)
import numpy as np
from safetensors.numpy import load_file

SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
}


def convert(folder: Path, output: Path) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    writer = gguf.GGUFWriter(output, "llama")
    for setting, source in SETTINGS.items():
        getattr(writer, f"add_{setting}")(config[source])

    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    by_id = sorted((id_, text) for text, id_ in tokenizer["model"]["vocab"].items())
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for token in tokenizer["added_tokens"]:
        kinds[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for _, text in by_id])
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    # A checkpoint pairs row i of a head with row i + half; llama.cpp pairs neighbours.
    head = config["hidden_size"] // config["num_attention_heads"]
    paired = np.arange(head).reshape(2, -1).T.ravel()
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        rows = tensor.astype(np.float16 if tensor.ndim == 2 else np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = rows[(np.arange(0, len(rows), head)[:, None] + paired).ravel()]
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", rows)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
