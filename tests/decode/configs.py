"""Generated models, with every kind of block and awkward sizes."""

from hypothesis import strategies as st

from slm_cli.arch.config import ModelConfig

_ROPE_SCALINGS = [
    {},
    {"rope_scaling": "linear", "rope_factor": 3.0},
    {"rope_scaling": "llama3", "rope_factor": 8.0, "rope_original_context": 30, "rope_fast_turns": 4.0},
    {"rope_scaling": "yarn", "rope_factor": 4.0, "rope_original_context": 30},
]


@st.composite
def configs(draw):
    flag, kv_heads = st.booleans(), draw(st.integers(1, 3))
    norm, positions = draw(st.sampled_from(["rms", "layer"])), draw(st.sampled_from(["rope", "learned"]))
    head_dim = draw(st.sampled_from([3, 6, 17, 32, 64, 70, 130]))
    window = draw(st.sampled_from([0, 0, 1, 20, 70]))
    rope = {}
    if positions == "rope":
        rope = draw(st.sampled_from(_ROPE_SCALINGS)) | {
            "rope_dim": draw(st.sampled_from([0, 2, head_dim // 4 * 2]))
        }
        rope["rope_local_theta"] = draw(st.sampled_from([0, 30.0])) if window else 0
    return ModelConfig(
        vocab_size=draw(st.integers(2, 300)),
        n_layer=draw(st.integers(1, 3)),
        n_embd=draw(st.integers(5, 150)),
        n_head=kv_heads * draw(st.sampled_from([1, 2, 3, 4, 13])),
        n_kv_head=kv_heads,
        head_dim=head_dim + (head_dim % 2 if positions == "rope" else 0),
        ffn_dim=draw(st.integers(1, 200)),
        block_size=draw(st.sampled_from([2, 33, 64, 65, 210])),
        norm=norm,
        norm_eps=draw(st.sampled_from([1e-6, 1e-2])),
        norm_bias=norm == "layer" and draw(flag),
        positions=positions,
        rope_theta=draw(st.sampled_from([100.0, 1e5])),
        qk_norm=draw(flag),
        activation=draw(st.sampled_from(["relu2", "swiglu", "geglu", "gelu", "gelu_tanh"])),
        qkv_bias=draw(flag),
        bias=draw(flag),
        tied=draw(flag),
        embed_norm=draw(flag),
        ngram_rows=draw(st.sampled_from([0, 1, 77])),
        qkv_embeddings=draw(flag),
        norm_offset=draw(flag),
        embed_scale=draw(flag),
        post_norms=draw(flag),
        parallel_residual=draw(flag),
        query_scalar=draw(st.sampled_from([0, 150])),
        sliding_window=window,
        global_layers=draw(st.sampled_from([(), (0,)])) if window else (),
        **rope,
    )
