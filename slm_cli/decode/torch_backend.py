"""The reference back end: the torch Transformer on a static KV cache."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from slm_cli.decode.backend import Span
from slm_cli.model.transformer import Transformer

Cache = list[tuple[Tensor, Tensor]]
"""Keys and values of each layer: [slots, KV heads, length, head size]."""


def attention_kernels() -> AbstractContextManager[object]:
    """All but cuDNN's, which makes a slow plan for every new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class CacheView:
    """The cache as one rectangular batch sees it.

    Row b writes to slot `write[b]` at `positions[b]`, and reads the slots `read` up to its own position.
    """

    def __init__(self, cache: Cache, write: Tensor, positions: Tensor, read: slice | Tensor, length: int):
        self._cache, self._read, self._length = cache, read, length
        self._at = (write[:, None], slice(None), positions)
        self._positions = positions
        self._mask: Tensor | None = None

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        for cached, new in zip(self._cache[layer], (k, v), strict=True):
            cached[self._at] = new.transpose(1, 2).to(cached.dtype)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.store(layer, k, v)
        keys, values = (cached[:, :, : self._length][self._read] for cached in self._cache[layer])
        # The query heads of one KV head pose as more query positions. Each KV head is then read once,
        # and no fused kernel has to accept a mask together with grouped heads.
        group = q.shape[1] // k.shape[1]
        folded = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
        if self._mask is None:
            future = (
                torch.arange(self._length, device=q.device) > self._positions.repeat(1, group)[:, :, None]
            )
            self._mask = torch.zeros_like(future, dtype=q.dtype).masked_fill_(future, -torch.inf)[:, None]
        return F.scaled_dot_product_attention(folded, keys, values, attn_mask=self._mask).reshape(q.shape)


class FreshView(CacheView):
    """For rows of equal length that start at position 0, plain causal attention does half the work."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.store(layer, k, v)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])


class TorchBackend:
    """Runs `model` as it is given, which should be in eval mode."""

    def __init__(self, model: Transformer) -> None:
        self.model, self.config = model, model.config
        parameter = next(model.parameters())
        self.device, self.dtype = parameter.device, parameter.dtype
        self.cache: Cache = []
        self.slots = self.length = 0

    @torch.no_grad()
    def reserve(self, slots: int, length: int) -> None:
        if slots <= self.slots and length <= self.length:
            return
        shape = (slots, self.config.n_kv_head, length, self.config.head_dim)
        for layer in range(self.config.n_layer):
            # Zeros, because attention multiplies masked entries by 0, which would not remove a stray NaN.
            keys, values = (torch.zeros(shape, device=self.device, dtype=self.dtype) for _ in range(2))
            if layer < len(self.cache):
                for grown, old in zip((keys, values), self.cache[layer], strict=True):
                    grown[: self.slots, :, : self.length] = old[:slots, :, :length]
            self.cache[layer : layer + 1] = [(keys, values)]
        self.slots, self.length = slots, length

    @torch.no_grad()
    def copy(self, source: int, target: int, length: int) -> None:
        for layer in self.cache:
            for cached in layer:
                cached[target, :, :length] = cached[source, :, :length]

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        return self.logits(spans).float().cpu().numpy()

    @torch.no_grad()
    def logits(self, spans: Sequence[Span]) -> Tensor:
        """What `forward` returns, left on the device."""
        groups = defaultdict(list)  # of spans within a factor of two in length, so that padding is cheap
        for span in sorted(spans, key=lambda span: span.slot):
            groups[len(span.tokens).bit_length()].append(span)
        hidden = {}
        for group in groups.values():
            for span, row in zip(group, self._hidden(group), strict=True):
                hidden[span.slot] = row[len(span.tokens) - span.outputs : len(span.tokens)]
        return self.model.logits(torch.cat([hidden[span.slot] for span in spans]))

    def _hidden(self, spans: Sequence[Span]) -> Tensor:
        width = max(len(span.tokens) for span in spans)
        # A short row repeats its last token at the same position, which stores the same thing again.
        offsets = np.minimum(np.arange(width), [[len(span.tokens) - 1] for span in spans])
        ids = [np.asarray(span.tokens, np.int64)[row] for span, row in zip(spans, offsets, strict=True)]
        places = offsets + np.array([[span.start] for span in spans])
        tokens, positions = torch.from_numpy(np.stack([ids, places])).to(self.device)
        slots = torch.tensor([span.slot for span in spans], device=self.device)
        first, last = spans[0].slot, spans[-1].slot
        read = slice(first, last + 1) if last - first + 1 == len(spans) else slots  # a slice is not a copy
        fresh = all(span.start == 0 and len(span.tokens) == width for span in spans)
        view = (FreshView if fresh else CacheView)(self.cache, slots, positions, read, int(places.max()) + 1)
        with attention_kernels():
            return self.model.hidden(tokens, positions, cache=view)
