"""The parts of a block. Shapes: B sequences, T positions, D width, H query and K KV heads of size d."""

import math
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import GATED_ACTIVATIONS
from slm_cli.model import cpu_ops, fingerprint

CosSin = tuple[Tensor, Tensor]
"""RoPE's `cos` and `signed_sin` (see `apply_rope`), each [B, T, 1, rotated channels]."""

_FP16_HIDDEN_LIMIT = 256  # leaves a factor of 256 for the product that follows


class AttentionImpl(Protocol):
    """Computes attention in place of the default, as a KV cache does."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From q [B, H, T, d] and the new k and v [B, K, T, d], the output [B, H, T, d].

        It applies the layer's sliding window itself, and divides the scores by the square root of d.
        """


def _matches_cpu_ops(*names: str) -> bool:
    """`cpu_ops` restates a layer's arithmetic, so it stands in only while neither of them has been edited."""
    return not fingerprint.cpu_ops_edited() and fingerprint.model_edits().isdisjoint(
        {*names, "layers", "layers.F"}
    )


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Linear(nn.Module):
    """Like `nn.Linear`, but left uninitialised, and computing in the input's dtype."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = _parameter(outputs, inputs)
        self.bias = _parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class Embedding(nn.Module):
    """Like `nn.Embedding`, but left uninitialised."""

    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.weight = _parameter(entries, width)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


def lookup_table(entries: int, width: int) -> nn.Embedding:
    """An uninitialised table. It is torch's own class, from which alone DDP takes sparse gradients."""
    return nn.Embedding.from_pretrained(torch.empty(entries, width), freeze=False)


class QkvEmbedding(nn.Module):
    """What the tokens themselves add to a layer's queries, keys and values.

    A query gets its own token's row of `match`, and a key gets the previous token's. So a token attends to
    whatever followed it before: an induction head, which a plain model takes two layers and many steps to
    form. `value` is a value embedding, as in the modded-nanogpt speedrun, and says what was found there.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.match = lookup_table(config.vocab_size, config.kv_dim)
        self.value = lookup_table(config.vocab_size, config.kv_dim)

    def forward(self, ids: Tensor, previous_ids: Tensor) -> Tensor:
        """[B, T, (H + 2K) · d], to be added to the output of `Attention.qkv`."""
        config = self.config
        q, k = self.match(torch.stack((ids, previous_ids)))
        if (group := config.n_head // config.n_kv_head) > 1:
            q = q.unflatten(-1, (-1, 1, config.head_dim)).expand(-1, -1, -1, group, -1).flatten(2)
        return torch.cat((q, k, self.value(ids)), -1)


class Norm(nn.Module):
    """RMSNorm or LayerNorm over the width, or with `per_head`, the RMSNorm of a head (QK-norm)."""

    def __init__(self, config: ModelConfig, per_head: bool = False) -> None:
        super().__init__()
        self.kind, self.eps = "rms" if per_head else config.norm, config.norm_eps
        width = config.head_dim if per_head else config.n_embd
        self.has_offset = config.norm_offset
        self.weight = _parameter(width)
        self.bias = _parameter(width) if config.norm_bias and not per_head else None
        self.use_cpu_ops = _matches_cpu_ops("layers.Norm", "F.rms_norm")

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float() + 1 if self.has_offset else self.weight
        if self.kind == "rms" and self.use_cpu_ops and cpu_ops.applies(x):
            return cpu_ops.RmsNorm.apply(x, weight, self.eps)
        weight = weight.to(x.dtype)  # mixed dtypes would lose the fused kernel
        if self.kind == "rms":
            return F.rms_norm(x, weight.shape, weight, self.eps)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.layer_norm(x, weight.shape, weight, bias, self.eps)


class Attention(nn.Module):
    """Causal self-attention, with grouped-query heads where K < H."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = Linear(config.n_embd, config.q_dim + 2 * config.kv_dim, config.qkv_bias)
        if config.qk_norm:
            self.q_norm = Norm(config, per_head=True)
            self.k_norm = Norm(config, per_head=True)
        self.out = Linear(config.q_dim, config.n_embd, config.bias)
        self.use_cpu_ops = _matches_cpu_ops("layers.Attention", "F.scaled_dot_product_attention")

    def forward(
        self,
        x: Tensor,
        cos_sin: CosSin | None,
        mask: Tensor | None,
        attention_impl: AttentionImpl | None,
        layer: int,
        embedded_qkv: Tensor | None = None,
    ) -> Tensor:
        config = self.config
        qkv = self.qkv(x) if embedded_qkv is None else self.qkv(x) + embedded_qkv
        heads = qkv.unflatten(-1, (-1, config.head_dim))  # [B, T, H + 2K, d]
        q, k, v = heads.split((config.n_head, config.n_kv_head, config.n_kv_head), dim=2)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if config.query_scalar:  # what follows divides by the square root of the head size
            q = q * math.sqrt(config.head_dim / config.query_scalar)
        if cos_sin is not None:
            q, k = apply_rope(q, *cos_sin), apply_rope(k, *cos_sin)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if attention_impl is not None:
            y = attention_impl.attend(layer, q, k, v)
        elif mask is None and self.use_cpu_ops and cpu_ops.applies(q):
            y = cpu_ops.CausalAttention.apply(q, k, v)
        else:
            grouped = config.n_kv_head != config.n_head
            if grouped and (mask is not None or q.dtype != torch.bfloat16):
                # Only FlashAttention reads grouped heads, and it takes no mask, fp32 or older GPU.
                k, v = (part.repeat_interleave(config.n_head // config.n_kv_head, 1) for part in (k, v))
                grouped = False
            y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
        return self.out(y.transpose(1, 2).flatten(2))


def apply_rope(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """With x = [x1, x2], returns [x1 cos - x2 sin, x2 cos + x1 sin]. `signed_sin` is [-sin, sin].

    Channels beyond those of `cos` stay as they are.
    """
    if (rotated := cos.shape[-1]) < x.shape[-1]:
        return torch.cat((apply_rope(x[..., :rotated], cos, signed_sin), x[..., rotated:]), -1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = config.activation
        projections = 2 if config.activation in GATED_ACTIVATIONS else 1  # a gate and a value, fused
        self.up = Linear(config.n_embd, projections * config.ffn_dim, config.bias)
        self.down = Linear(config.ffn_dim, config.n_embd, config.bias)
        # Training does not keep an output small if a norm follows it, and Gemma's would overflow fp16.
        self.may_overflow_fp16 = config.post_norms and not config.bias

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float16 or not self.may_overflow_fp16:
            return self.down(self._activate(self.up(x)))
        # `down` is linear, so each token can go through it scaled down, and be scaled back in fp32.
        hidden = self._activate(self.up(x).float())
        scale = (hidden.detach().abs().amax(-1, keepdim=True) / _FP16_HIDDEN_LIMIT).clamp(min=1)
        return self.down((hidden / scale).half()) * scale

    def _activate(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            gate, value = x.chunk(2, dim=-1)
            x = F.silu(gate) * value
        elif self.activation == "geglu":
            gate, value = x.chunk(2, dim=-1)
            x = F.gelu(gate, approximate="tanh") * value
        elif self.activation == "relu2":
            x = F.relu(x).square()
        elif self.activation == "gelu":
            x = F.gelu(x)
        elif self.activation == "gelu_tanh":
            x = F.gelu(x, approximate="tanh")
        else:
            raise NotImplementedError("Add the new activation to FeedForward in model/layers.py.")
        return x


class Block(nn.Module):
    """Pre-norm attention and feed-forward layers, each added to the residual stream."""

    def __init__(self, config: ModelConfig, has_qkv_embedding: bool = False) -> None:
        super().__init__()
        self.dropout, self.is_parallel = config.dropout, config.parallel_residual
        # The Transformer looks it up, since a block may be compiled and sparse gradients cannot be.
        self.qkv_embed = QkvEmbedding(config) if has_qkv_embedding else None
        self.attn_norm = Norm(config)
        self.attn = Attention(config)
        self.attn_post_norm = Norm(config) if config.post_norms else None
        self.ffn_norm = Norm(config)
        self.ffn = FeedForward(config)
        self.ffn_post_norm = Norm(config) if config.post_norms else None

    def forward(
        self,
        x: Tensor,
        cos_sin: CosSin | None,
        mask: Tensor | None,
        attention_impl: AttentionImpl | None,
        layer: int,
        embedded_qkv: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Attention and the feed-forward layer compute in `dtype`, if that is not the stream's own."""
        dtype = dtype or x.dtype
        attended = self.attn(self.attn_norm(x).to(dtype), cos_sin, mask, attention_impl, layer, embedded_qkv)
        after_attention = self._add(x, attended, self.attn_post_norm)
        ffn_input = self.ffn_norm(x if self.is_parallel else after_attention)
        return self._add(after_attention, self.ffn(ffn_input.to(dtype)), self.ffn_post_norm)

    def _add(self, x: Tensor, output: Tensor, post_norm: Norm | None) -> Tensor:
        if post_norm is not None:
            output = post_norm(output.to(x.dtype))
        return x + F.dropout(output, self.dropout, self.training)


fingerprint.watch(__name__)
