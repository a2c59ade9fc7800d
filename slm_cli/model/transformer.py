"""The one Transformer. Every preset and every imported model is this class with another config."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slm_cli.arch.attention import (
    attention_window,
    has_local_rope,
    is_local,
    rope_amplitude,
    scale_frequencies,
)
from slm_cli.arch.config import IGNORED, ModelConfig
from slm_cli.arch.lookups import LOOK_BACK, has_qkv_embeddings, looks_back, ngram_rows
from slm_cli.arch.tensors import tensor_table
from slm_cli.model import fingerprint
from slm_cli.model.arrays import to_array, to_tensor
from slm_cli.model.device import MAX_INNER_SIZE
from slm_cli.model.layers import AttentionImpl, Block, CosSin, Embedding, Linear, Norm, lookup_table

logger = logging.getLogger(__name__)

INIT_STD = 0.02


class Output(NamedTuple):
    logits: Tensor  # [B, T, V]
    loss: Tensor | None  # the mean over targets, if any were given


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, *, initialise: bool = True) -> None:
        super().__init__()
        self.config = config
        self.embed = Embedding(config.vocab_size, config.n_embd)
        if config.positions == "learned":
            self.positions = Embedding(config.block_size, config.n_embd)
        if config.embed_norm:
            self.embed_norm = Norm(config)
        if config.ngram_rows:
            self.ngrams = lookup_table(config.ngram_rows, config.n_embd)
        layers = range(config.n_layer)
        self.blocks = nn.ModuleList(Block(config, has_qkv_embeddings(config, layer)) for layer in layers)
        self.final_norm = Norm(config)
        if not config.tied:
            self.head = Linear(config.n_embd, config.vocab_size)
        if initialise:
            self._initialise()

    @classmethod
    def from_weights(
        cls,
        config: ModelConfig,
        weights: Mapping[str, np.ndarray],
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """A model in eval mode with a copy of `weights`."""
        model = cls(config, initialise=False)
        for name, parameter in model.named_parameters():
            tensor = to_tensor(weights[name])
            if tensor.shape != parameter.shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)}, not {list(parameter.shape)}")
            parameter.data = torch.empty(tensor.shape, dtype=dtype).copy_(tensor)
        return model.to(device).eval()

    def weights(self) -> dict[str, np.ndarray]:
        """On a CPU these share the parameters' memory."""
        return {name: to_array(parameter) for name, parameter in self.named_parameters()}

    @property
    def head_weight(self) -> Tensor:
        return (self.embed if self.config.tied else self.head).weight

    def hidden(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        attention_impl: AttentionImpl | None = None,
        dtype: torch.dtype | None = None,
        earlier_ids: Sequence[Tensor] = (),
    ) -> Tensor:
        """The final states [B, T, D], computed in `dtype`. Checks nothing, so never waits for the device.

        `mask` [B, 1, T, T] is true where a query may see a key; without it attention is causal.
        A layer with a sliding window also hides the keys whose `positions` lie too far back.
        `earlier_ids` are the ids one and two places back, each [B, T], for a caller that keeps a cache.
        """
        config = self.config
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device)[None]
        if looks_back(config) and not earlier_ids:
            earlier_ids = [_ids_back(ids, mask, back) for back in range(1, LOOK_BACK + 1)]
        x = self._embed(ids, positions, earlier_ids)
        dtype = dtype or x.dtype
        # The gains of Gemma's post-norms take its residual stream far beyond fp16's largest number.
        stream_dtype = torch.float32 if dtype == torch.float16 and config.post_norms else dtype
        x = F.dropout(x.to(stream_dtype), config.dropout, self.training)

        cos_sin = self._rope_cos_sin(positions, dtype) if config.positions == "rope" else None
        local_cos_sin = self._rope_cos_sin(positions, dtype, local=True) if config.rope_local_theta else None
        local_mask = mask
        if attention_impl is None and 0 < config.sliding_window < ids.shape[1]:
            within_window = window_mask(positions, config.sliding_window)
            local_mask = (causal_mask(ids) if mask is None else mask) & within_window
        for layer, block in enumerate(self.blocks):
            embedded_qkv = None
            if isinstance(block.qkv_embed, nn.Module):
                embedded_qkv = block.qkv_embed(ids, earlier_ids[0]).to(dtype)
            x = block(
                x,
                local_cos_sin if has_local_rope(config, layer) else cos_sin,
                local_mask if is_local(config, layer) else mask,
                attention_impl,
                # Only a cache needs the index; without it all blocks of a kind share one compiled graph.
                0 if attention_impl is None else layer,
                embedded_qkv,
                dtype,
            )
        return self.final_norm(x).to(dtype)

    def _embed(self, ids: Tensor, positions: Tensor, earlier_ids: Sequence[Tensor]) -> Tensor:
        x = self.embed(ids)
        if self.config.embed_scale:
            x = x * math.sqrt(self.config.n_embd)
        if self.config.positions == "learned":
            x = x + self.positions(positions)
        if self.config.embed_norm:
            x = self.embed_norm(x)
        if self.config.ngram_rows:
            previous, before_previous = earlier_ids
            rows = ngram_rows(ids, previous, before_previous, self.config.ngram_rows)
            x = x + self.ngrams(torch.stack(rows)).sum(0)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.head_weight.to(hidden.dtype)
        limit = MAX_INNER_SIZE.get(hidden.device.type)
        if limit and torch.is_grad_enabled():  # the backward product has the vocabulary as its inner size
            return torch.cat([F.linear(hidden, part) for part in head.split(limit)], -1)
        return F.linear(hidden, head)

    def forward(
        self, ids: Tensor, targets: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> Output:
        """Logits for ids [B, T], and their loss against `targets`. `attention_mask` is 0 at padding."""
        mask = self._checked_mask(ids, attention_mask)
        if targets is not None:
            self._check_ids("targets", targets, like=ids, ignored=IGNORED)
        logits = self.logits(self.hidden(ids, mask=mask))
        if targets is None:
            return Output(logits, None)
        return Output(logits, F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten()))

    def next_token_logits(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """[B, V]: what follows each sequence's last token that is not padding."""
        hidden = self.hidden(ids, mask=self._checked_mask(ids, attention_mask))
        kept = torch.ones_like(ids) if attention_mask is None else attention_mask != 0
        last = kept.cumsum(1).argmax(1)  # the running count first reaches its total at the last real token
        return self.logits(hidden[torch.arange(len(ids)), last])

    def attention_weights(self, ids: Tensor, attention_mask: Tensor | None = None) -> list[Tensor]:
        """Each layer's attention probabilities [B, H, T, T]."""
        mask = self._checked_mask(ids, attention_mask)
        if fingerprint.changed_definitions() & {
            "layers.Attention",
            "layers.F",
            "F.scaled_dot_product_attention",
        }:
            logger.warning(
                "Attention has been edited. These are standard attention's weights for its q and k."
            )
        recorder = _AttentionRecorder(self.config, causal_mask(ids) if mask is None else mask)
        self.hidden(ids, mask=mask, attention_impl=recorder)
        return recorder.weights

    @torch.no_grad()
    def _initialise(self) -> None:
        config = self.config
        # "scaled" is GPT-2's rule: the residual stream's variance then does not grow with the depth.
        residual_scale = {"zero": 0.0, "scaled": (2 * config.n_layer) ** -0.5, "normal": 1.0}
        for name, spec in tensor_table(config).items():
            parameter = self.get_parameter(name)
            if spec.role == "gain":
                parameter.fill_(0 if config.norm_offset else 1)
            elif spec.role == "bias" or spec.init_std == 0:
                parameter.zero_()
            elif spec.role == "residual":
                parameter.normal_(0, INIT_STD * residual_scale[config.residual_init])
            else:
                parameter.normal_(0, spec.init_std or INIT_STD)

    def _rope_cos_sin(self, positions: Tensor, dtype: torch.dtype, local: bool = False) -> CosSin:
        config, size = self.config, self.config.rotated_dim
        channels = torch.arange(0, size, 2, dtype=torch.float32, device=positions.device)
        theta = config.rope_local_theta if local else config.rope_theta
        inv_freq = 1 / torch.full_like(channels, theta) ** (channels / size)
        if config.rope_scaling != "none" and not local:
            inv_freq = scale_frequencies(config, inv_freq, pairs=channels / 2)
        angles = positions[..., None, None] * inv_freq  # [B, T, 1, size / 2]
        cos, sin = angles.cos(), angles.sin()
        if (amplitude := rope_amplitude(config, local)) != 1:
            cos, sin = cos * amplitude, sin * amplitude
        cos, sin = cos.to(dtype), sin.to(dtype)
        return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)

    def _checked_mask(self, ids: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        """Refuse what `hidden` cannot take, and turn a key-padding mask into its `mask`."""
        if ids.ndim != 2:
            raise ValueError(f"ids must have shape [batch, length], not {list(ids.shape)}")
        if not 1 <= ids.shape[1] <= self.config.block_size:
            raise ValueError(f"a sequence holds 1 to {self.config.block_size} tokens, not {ids.shape[1]}")
        self._check_ids("ids", ids, like=ids)
        if attention_mask is None:
            return None
        _check_shape("attention_mask", attention_mask, ids)
        itself = torch.eye(ids.shape[1], dtype=torch.bool, device=ids.device)  # leaves no row empty
        return causal_mask(ids) & ((attention_mask != 0)[:, None, None] | itself)

    def _check_ids(self, name: str, ids: Tensor, like: Tensor, ignored: int = 0) -> None:
        _check_shape(name, ids, like)
        if ids.dtype != torch.long:
            raise TypeError(f"{name} must be torch.long, not {ids.dtype}")
        if torch.compiler.is_compiling():  # reading values would break the graph
            return
        wrong = ids[((ids < 0) | (ids >= self.config.vocab_size)) & (ids != ignored)]
        if len(wrong):
            raise ValueError(f"{name} must lie in 0..{self.config.vocab_size - 1}, but hold {int(wrong[0])}")


def causal_mask(ids: Tensor) -> Tensor:
    return torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).tril()


def window_mask(positions: Tensor, window: int) -> Tensor:
    """[B, 1, T, T] from positions [B, T]: false where a key is `window` or more positions behind."""
    return positions[:, None, None, :] > positions[:, None, :, None] - window


def _ids_back(ids: Tensor, mask: Tensor | None, back: int) -> Tensor:
    """The id `back` places before each, or 0 where there is none that it may see, as in packed sequences."""
    earlier = ids[:, :-back]
    if mask is not None:
        earlier = earlier * mask.diagonal(-back, -2, -1).flatten(0, -2)
    return F.pad(earlier, (ids.shape[1] - earlier.shape[1], 0))


def _check_shape(name: str, tensor: Tensor, ids: Tensor) -> None:
    if tensor.shape != ids.shape:
        raise ValueError(f"{name} must have the shape of ids, {list(ids.shape)}, not {list(tensor.shape)}")


class _AttentionRecorder:
    """Attention written out, since the fused kernel never forms the probabilities."""

    def __init__(self, config: ModelConfig, mask: Tensor) -> None:
        self.config, self.mask = config, mask
        self.weights: list[Tensor] = []

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        positions = torch.arange(q.shape[2], device=q.device)[None]
        mask = self.mask & window_mask(positions, attention_window(self.config, layer))
        self.weights.append(scores.masked_fill(~mask, -math.inf).softmax(-1))
        return self.weights[-1] @ v


fingerprint.watch(__name__)
