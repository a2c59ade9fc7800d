"""Foreign checkpoints made from stock transformers models, without the tables under test."""

import copy
import re
from functools import cache

import numpy as np
import torch
import transformers

from slm_cli.checkpoint.native import save_native
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.model.transformer import Transformer
from slm_cli.text.vocabularies import load_tokenizer
from tests.models import random_weights, small_config

IDS = np.random.default_rng(0).integers(0, 257, 24).tolist()
LLAMA = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 48,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
GPT2 = {
    "vocab_size": 257,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 8,
    "n_positions": 48,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def stock(model_type, **settings):
    """A transformers model with every tensor random."""
    sizes = GPT2 if model_type == "gpt2" else LLAMA
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.15 + is_gain
    return model


def stock_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def our_logits(path, ids=IDS, **options):
    checkpoint = open_checkpoint(path, **options)
    model = Transformer.from_weights(checkpoint.config, checkpoint.weights)
    with torch.no_grad():
        return model.logits(model.hidden(torch.tensor([ids])))[0].numpy()


def native_file(path, name="smolgpt", tokenizer=None, **overrides):
    tokenizer = tokenizer or load_tokenizer("bytes")
    config = small_config(name, **{"vocab_size": tokenizer.size} | overrides)
    save_native(path, config, random_weights(config), tokenizer, step=7, info={"val_loss": 1.5})
    return path


def renamed(state, **names):
    pattern = re.compile("|".join(rf"\b{name}\b" for name in names))
    return {
        pattern.sub(lambda match: names[match[0]], re.sub(r"^(model|transformer)\.", "", key)): tensor
        for key, tensor in state.items()
    }


def interleaved(model):
    """Rows 0..3 and 4..7 of each head of Q and K become its even and odd rows."""
    order = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    return {
        name: tensor.view(-1, 8, 64)[:, order].flatten(0, 1) if re.search("[qk]_proj", name) else tensor
        for name, tensor in model.state_dict().items()
    }


def outputs_first(model):
    return {
        name: tensor.T.contiguous() if ".c_" in name and tensor.ndim == 2 else tensor
        for name, tensor in model.state_dict().items()
    }


def _smolgpt():
    model = stock(
        "apertus", hidden_act="relu2", rope_parameters={"rope_type": "default", "rope_theta": 500.0}
    )
    state = renamed(
        model.state_dict(), embed_tokens="token_emb", layers="blocks", self_attn="attn", mlp="ffn",
        attention_layernorm="norm1", feedforward_layernorm="norm2", up_proj="c_fc", down_proj="c_proj",
        norm="norm_f",
    )  # fmt: skip
    config = {
        "vocab_size": 257,
        "n_embd": 64,
        "n_head": 8,
        "n_kv_head": 2,
        "n_layer": 2,
        "block_size": 48,
        "hidden_dim": 96,
    }
    return model, {"model_state_dict": state, "config": config | {"rope_theta": 500.0}}


def _cyberslm():
    model = stock("llama", num_key_value_heads=8, rms_norm_eps=1e-6)
    state = renamed(
        interleaved(model), embed_tokens="embedding", self_attn="attn", mlp="ffn", norm="final_norm",
        input_layernorm="attn_norm", post_attention_layernorm="ffn_norm", up_proj="val_proj",
        down_proj="out_proj",
    )  # fmt: skip
    config = {
        "max_seq_len": 48,
        "hidden_dim": 64,
        "num_layers": 2,
        "num_heads": 8,
        "head_dim": 8,
        "rope_base": 10000,
    }
    random_state = {"numpy": np.random.RandomState(0).get_state(), "torch": torch.get_rng_state()}
    return model, {"model_state": state, "config": config, "step": 200, "rng_state": random_state}


def _llama2c():
    model = stock("llama")
    state = renamed(
        interleaved(model), embed_tokens="tok_embeddings", lm_head="output", self_attn="attention",
        mlp="feed_forward", input_layernorm="attention_norm", post_attention_layernorm="ffn_norm",
        q_proj="wq", k_proj="wk", v_proj="wv", o_proj="wo", gate_proj="w1", up_proj="w3", down_proj="w2",
    )  # fmt: skip
    arguments = {
        "dim": 64,
        "n_layers": 2,
        "n_heads": 8,
        "n_kv_heads": 2,
        "max_seq_len": 48,
        "multiple_of": 32,
    }
    return model, {"model": state, "model_args": arguments, "iter_num": 5}


def _nanogpt():
    model = stock("gpt2", activation_function="gelu")
    state = outputs_first(model) | {"transformer.h.0.attn.bias": torch.ones(1, 1, 48, 48).tril()}
    arguments = {"n_layer": 2, "n_head": 8, "n_embd": 64, "block_size": 48, "bias": True, "vocab_size": 257}
    return model, {"model": state, "model_args": arguments, "best_val_loss": torch.tensor(2.5)}


def _minigpt():
    model = stock("gpt2", activation_function="gelu", tie_word_embeddings=False)
    for block in model.transformer.h:
        block.attn.c_attn.bias.data.zero_()
    state = {
        name.replace("mlp.c_fc", "mlp.net.0").replace("mlp.c_proj", "mlp.net.2"): tensor
        for name, tensor in outputs_first(model).items()
        if not name.endswith("c_attn.bias")
    }
    state = renamed(
        state, wte="token_embedding", wpe="position_embedding", h="blocks", ln_1="ln1", ln_2="ln2",
        ln_f="final_norm", attn="attention", c_attn="qkv", c_proj="output_projection", mlp="feed_forward",
    )  # fmt: skip
    return model, {"model_state": state, "config": {"n_head": 8}}


MAKERS = {
    "smolgpt": _smolgpt,
    "cyberslm": _cyberslm,
    "llama2c": _llama2c,
    "nanogpt": _nanogpt,
    "minigpt": _minigpt,
}


@cache
def _made(name):
    model, entries = MAKERS[name]()
    return entries, stock_logits(model)


def foreign(name):
    """What that family's trainer saves, its state dict, and the logits that it should give."""
    entries, logits = copy.deepcopy(_made(name))
    return entries, next(iter(entries.values())), logits


def saved(path, entries, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(entries, path, **options)
    return path
