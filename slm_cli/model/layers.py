"""The parts of a block. Shapes: B sequences, T positions, D width, H query and K KV heads of size d."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slm_cli.arch.config import ModelConfig
from slm_cli.model import cpu_ops

Rotation = tuple[Tensor, Tensor]


class Attender(Protocol):
    """Computes attention in place of the default, as a KV cache does."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From q [B, H, T, d] and the new k and v [B, K, T, d], the output [B, H, T, d]."""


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


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, per_head: bool = False) -> None:
        super().__init__()
        self.kind, self.eps = "rms" if per_head else config.norm, config.norm_eps
        width = config.head_dim if per_head else config.n_embd
        self.weight = _parameter(width)
        self.bias = _parameter(width) if config.norm_bias and not per_head else None

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "rms" and cpu_ops.applies(x):
            return cpu_ops.RmsNorm.apply(x, self.weight, self.eps)
        weight = self.weight.to(x.dtype)  # mixed dtypes would lose the fused kernel
        if self.kind == "rms":
            return F.rms_norm(x, weight.shape, weight, self.eps)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.layer_norm(x, weight.shape, weight, bias, self.eps)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = Linear(config.n_embd, config.q_dim + 2 * config.kv_dim, config.qkv_bias)
        if config.qk_norm:
            self.q_norm = Norm(config, per_head=True)
            self.k_norm = Norm(config, per_head=True)
        self.out = Linear(config.q_dim, config.n_embd, config.bias)

    def forward(
        self, x: Tensor, rotation: Rotation | None, mask: Tensor | None, cache: Attender | None, layer: int
    ) -> Tensor:
        config = self.config
        heads = self.qkv(x).unflatten(-1, (-1, config.head_dim))  # [B, T, H + 2K, d]
        q, k, v = heads.split((config.n_head, config.n_kv_head, config.n_kv_head), dim=2)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = _rotate(q, *rotation), _rotate(k, *rotation)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if cache is not None:
            y = cache.attend(layer, q, k, v)
        elif mask is None and cpu_ops.applies(q):
            y = cpu_ops.CausalAttention.apply(q, k, v)
        else:
            grouped = config.n_kv_head != config.n_head
            if grouped and (mask is not None or q.dtype != torch.bfloat16):
                # Only FlashAttention reads grouped heads, and it takes no mask, fp32 or older GPU.
                k, v = (part.repeat_interleave(config.n_head // config.n_kv_head, 1) for part in (k, v))
                grouped = False
            y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
        return self.out(y.transpose(1, 2).flatten(2))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`sin` is negated in its first half, so that swapping the halves of x completes the rotation."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.up = Linear(config.n_embd, config.ffn_dim * (1 + (config.activation == "swiglu")), config.bias)
        self.down = Linear(config.ffn_dim, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.activation == "swiglu":
            gate, value = x.chunk(2, dim=-1)
            x = F.silu(gate) * value
        elif self.activation == "relu2":
            x = F.relu(x).square()
        else:
            x = F.gelu(x, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        return self.down(x)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attn_norm = Norm(config)
        self.attn = Attention(config)
        self.ffn_norm = Norm(config)
        self.ffn = FeedForward(config)

    def forward(
        self, x: Tensor, rotation: Rotation | None, mask: Tensor | None, cache: Attender | None, layer: int
    ) -> Tensor:
        x = x + F.dropout(
            self.attn(self.attn_norm(x), rotation, mask, cache, layer), self.dropout, self.training
        )
        return x + F.dropout(self.ffn(self.ffn_norm(x)), self.dropout, self.training)
