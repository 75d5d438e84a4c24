"""Writes a BERT embedder with mean pooling as a float32 GGUF file. Usage: MODEL_FOLDER FILE.

conda-forge's llama.cpp has no converter, so this uses the `gguf` package's writer and its table of names.
"""

import json
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file

source, target = map(Path, sys.argv[1:])
config = json.loads((source / "config.json").read_text())
partial = target.with_suffix(".partial")
writer = gguf.GGUFWriter(partial, "bert")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_layer_norm_eps(config["layer_norm_eps"])
writer.add_causal_attention(False)
writer.add_pooling_type(gguf.PoolingType.MEAN)


def spelled(token: str) -> str:
    """WordPiece marks the pieces that continue a word, and llama.cpp those that begin one."""
    if token.startswith("[") and token.endswith("]"):
        return token
    return token.removeprefix("##") if token.startswith("##") else f"\u2581{token}"


vocabulary = (source / "vocab.txt").read_text(encoding="utf-8").removesuffix("\n").split("\n")
writer.add_tokenizer_model("bert")
writer.add_token_list([spelled(token) for token in vocabulary])
writer.add_token_type_count(config["type_vocab_size"])
writer.add_bos_token_id(vocabulary.index("[CLS]"))
writer.add_sep_token_id(vocabulary.index("[SEP]"))
writer.add_unk_token_id(vocabulary.index("[UNK]"))
writer.add_pad_token_id(vocabulary.index("[PAD]"))

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
for name, weights in load_file(source / "model.safetensors").items():
    if not name.startswith(("pooler.", "embeddings.position_ids")):
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weights)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
partial.rename(target)
