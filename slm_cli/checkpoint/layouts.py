"""What each family of files calls our tensors and settings. Import and export use the same tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Layout:
    name: str
    block: str  # the prefix of a layer, before its number
    # Our module -> theirs. Several names, with spaces between, are the pieces of one of our fused tensors.
    top: Mapping[str, str]
    modules: Mapping[str, str]
    traits: Mapping[str, object] = field(default_factory=dict)  # what their code always computes
    usual: Mapping[str, object] = field(default_factory=dict)  # what holds unless the file says otherwise
    keys: Mapping[str, str] = field(default_factory=dict)  # our setting -> its names in their config
    needs: tuple[str, ...] = ("n_head", "rope_theta", "block_size")  # what must come from somewhere
    body: str = ""  # a prefix of everything but the head, which some files leave out
    transposed: bool = False  # a block's matrices are [in, out]
    interleaved: bool = False  # RoPE pairs channels 2i and 2i + 1
    grouped: bool = False  # there may be fewer key/value heads than query heads
    any_head_dim: bool = False  # the heads need not add up to the width

    def theirs(self, ours: str) -> list[str]:
        """Their names for one of our tensors; none if they have no such tensor."""
        module, _, kind = ours.rpartition(".")
        if module.startswith("blocks."):
            _, layer, module = module.split(".", 2)
            prefix, names = f"{self.body}{self.block}{layer}.", self.modules.get(module, "")
        else:
            prefix, names = "" if module == "head" else self.body, self.top.get(module, "")
        return [f"{prefix}{name}.{kind}" for name in names.split()]


def _top(embed: str, final_norm: str, head: str = "lm_head", positions: str = "") -> dict[str, str]:
    return {"embed": embed, "positions": positions, "final_norm": final_norm, "head": head}


def _block(
    attn_norm: str, qkv: str, out: str, ffn_norm: str, up: str, down: str, qk_norm: str = ""
) -> dict[str, str]:
    modules = {"attn_norm": attn_norm, "attn.qkv": qkv, "attn.out": out}
    if qk_norm:
        modules |= {"attn.q_norm": qk_norm.format("q"), "attn.k_norm": qk_norm.format("k")}
    return modules | {"ffn_norm": ffn_norm, "ffn.up": up, "ffn.down": down}


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# fmt: off
_ROPE = {"norm": "rms", "norm_bias": False, "positions": "rope"}
_LEARNED = {"norm": "layer", "positions": "learned", "qk_norm": False}
_ERF = _LEARNED | {"activation": "gelu", "norm_eps": 1e-5}
_NO_BIAS = {"qkv_bias": False, "bias": False}
_SWIGLU = _ROPE | {"activation": "swiglu", "qk_norm": False}
_RELU2 = _ROPE | {"activation": "relu2", "qk_norm": True}
_GPT_KEYS = _same("vocab_size block_size n_embd n_head n_layer")

NATIVE = Layout(
    "slm", "blocks.", _top("embed", "final_norm", "head", "positions"),
    _block("attn_norm", "attn.qkv", "attn.out", "ffn_norm", "ffn.up", "ffn.down", "attn.{}_norm"),
)
SMOLGPT = Layout(
    "smolgpt", "blocks.", _top("token_emb", "norm_f"),
    _block("norm1", "attn.q_proj attn.k_proj attn.v_proj", "attn.o_proj",
           "norm2", "ffn.c_fc", "ffn.c_proj", "attn.{}_norm"),
    traits=_RELU2 | _NO_BIAS | {"norm_eps": 1e-5}, usual={"tied": True, "residual_init": "zero"},
    grouped=True,
    keys=_GPT_KEYS | _same("n_kv_head rope_theta") | {"ffn_dim": "hidden_dim"},
)
CYBERSLM = Layout(
    "cyberslm", "layers.", _top("embedding", "final_norm"),
    _block("attn_norm", "attn.q_proj attn.k_proj attn.v_proj", "attn.o_proj",
           "ffn_norm", "ffn.gate_proj ffn.val_proj", "ffn.out_proj"),
    traits=_SWIGLU | _NO_BIAS, usual={"tied": True, "norm_eps": 1e-6}, interleaved=True,
    keys=_same("vocab_size head_dim norm_eps") | {
        "block_size": "max_seq_len", "n_embd": "hidden_dim hidden_size", "n_layer": "num_layers",
        "n_head": "num_heads", "ffn_dim": "ffn_hidden_dim ffn_size", "rope_theta": "rope_base",
        "tied": "tie_weights weight_tying",
    },
)
MINIGPT = Layout(
    "minigpt", "blocks.", _top("token_embedding", "final_norm", positions="position_embedding"),
    _block("ln1", "attention.qkv", "attention.output_projection",
           "ln2", "feed_forward.net.0", "feed_forward.net.2"),
    traits=_ERF | {"norm_bias": True, "qkv_bias": False, "bias": True},
    usual={"tied": False, "residual_init": "normal"}, keys=_GPT_KEYS, needs=("n_head",),
)
NANOGPT = Layout(
    "nanogpt", "h.", _top("wte", "ln_f", positions="wpe"),
    _block("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"),
    traits=_ERF, usual={"tied": True},
    keys=_GPT_KEYS, needs=("n_head",), body="transformer.",
)
LLAMA2C = Layout(
    "llama2.c", "layers.", _top("tok_embeddings", "norm", "output"),
    _block("attention_norm", "attention.wq attention.wk attention.wv", "attention.wo",
           "ffn_norm", "feed_forward.w1 feed_forward.w3", "feed_forward.w2"),
    traits=_SWIGLU | _NO_BIAS, usual={"tied": True, "norm_eps": 1e-5, "rope_theta": 10_000},
    interleaved=True, grouped=True,
    keys=_same("vocab_size norm_eps") | {
        "n_embd": "dim", "n_layer": "n_layers", "n_head": "n_heads", "n_kv_head": "n_kv_heads",
        "block_size": "max_seq_len",
    },
)

# Hugging Face. A layout's name is its `model_type`.
GPT2 = Layout(
    "gpt2", NANOGPT.block, NANOGPT.top, NANOGPT.modules,
    traits=_LEARNED | {"norm_bias": True, "qkv_bias": True, "bias": True},
    usual={"tied": True, "norm_eps": 1e-5}, needs=("n_head", "activation"),
    body="transformer.", transposed=True,
    keys=_same("vocab_size n_embd n_head n_layer") | {
        "block_size": "n_positions", "ffn_dim": "n_inner", "norm_eps": "layer_norm_epsilon",
        "tied": "tie_word_embeddings",
    },
)


def _llama_like(name: str, traits: Mapping[str, object], attn_norm: str, ffn_norm: str, up: str) -> Layout:
    return Layout(
        name, "layers.", _top("embed_tokens", "norm"),
        _block(attn_norm, "self_attn.q_proj self_attn.k_proj self_attn.v_proj", "self_attn.o_proj",
               ffn_norm, up, "mlp.down_proj", "self_attn.{}_norm" if traits["qk_norm"] else ""),
        traits=traits, usual={"tied": True}, needs=("n_head", "rope_theta", "block_size", "norm_eps"),
        body="model.", grouped=True, any_head_dim=True,
        keys=_same("vocab_size head_dim") | {
            "n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads",
            "n_kv_head": "num_key_value_heads", "ffn_dim": "intermediate_size",
            "block_size": "max_position_embeddings", "norm_eps": "rms_norm_eps", "rope_theta": "rope_theta",
            "tied": "tie_word_embeddings",
        },
    )


_LLAMA_NAMES = "input_layernorm", "post_attention_layernorm", "mlp.gate_proj mlp.up_proj"
LLAMA = _llama_like("llama", _SWIGLU, *_LLAMA_NAMES)
QWEN3 = _llama_like("qwen3", _SWIGLU | _NO_BIAS | {"qk_norm": True}, *_LLAMA_NAMES)
APERTUS = _llama_like(
    "apertus", _RELU2 | _NO_BIAS, "attention_layernorm", "feedforward_layernorm", "mlp.up_proj"
)


# GGUF. A layout's name is its `general.architecture`.
def _gguf(name: str, traits: Mapping[str, object], qkv: str, up: str, interleaved: bool = False) -> Layout:
    return Layout(
        name, "blk.", _top("token_embd", "output_norm", "output", "position_embd"),
        _block("attn_norm", qkv, "attn_output", "ffn_norm", up, "ffn_down", "attn_{}_norm"),
        traits=traits, interleaved=interleaved, grouped=name != "gpt2", any_head_dim=name != "gpt2",
    )


HF_LAYOUTS = (GPT2, LLAMA, QWEN3, APERTUS)
READABLE = (SMOLGPT, CYBERSLM, MINIGPT, NANOGPT, LLAMA2C, *HF_LAYOUTS)
GGUF_LAYOUTS = (
    _gguf("gpt2", GPT2.traits, "attn_qkv", "ffn_up"),
    _gguf("llama", LLAMA.traits, "attn_q attn_k attn_v", "ffn_gate ffn_up", interleaved=True),
    _gguf("qwen3", QWEN3.traits, "attn_q attn_k attn_v", "ffn_gate ffn_up"),
    _gguf("apertus", {**APERTUS.traits, "tied": False}, "attn_q attn_k attn_v", "ffn_up"),
)
# fmt: on
