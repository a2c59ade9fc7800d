"""The reference back end: the torch Transformer on a static KV cache, or on none if it has been edited."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import getpid

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from slm_cli.arch.attention import attention_window
from slm_cli.arch.lookups import LOOK_BACK, looks_back
from slm_cli.decode.backend import Backend, Draws, Span
from slm_cli.decode.sampler import Sampler
from slm_cli.decode.torch_sampler import sample_rows
from slm_cli.errors import SlmError
from slm_cli.model.device import MAX_INNER_SIZE
from slm_cli.model.fingerprint import changed_definitions
from slm_cli.model.transformer import Transformer

logger = logging.getLogger(__name__)

KVCache = list[tuple[Tensor, Tensor]]
"""Keys and values of each layer: [slots, KV heads, length, head size]."""


# torch's choice of attention kernels and its number of threads belong to the whole process. So when calls
# in several threads overlap, each setting is put back to what it was before the first of them.
_attention_lock, _attention_setting, _attention_users = threading.Lock(), ExitStack(), list[int]()
_threads_before: list[int] = []


@contextmanager
def attention_kernels(device: torch.device) -> Iterator[None]:
    """On CUDA, all but cuDNN's, which makes a slow plan for every new shape."""
    if device.type != "cuda":
        yield
        return
    with _attention_lock:
        if not _attention_users:
            kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
            _attention_setting.enter_context(sdpa_kernel(kernels))
        _attention_users.append(threading.get_ident())
    try:
        yield
    finally:
        with _attention_lock:
            _attention_users.remove(threading.get_ident())
            if not _attention_users:
                _attention_setting.close()


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    before = next(iter(_threads_before[:1]), torch.get_num_threads())
    if count is None or count == before == torch.get_num_threads():
        yield
        return
    _threads_before.append(before)
    try:
        torch.set_num_threads(count)
        yield
    finally:
        torch.set_num_threads(before)
        _threads_before.pop()


class CacheView:
    """The cache as one rectangular batch sees it.

    Row b writes to slot `write[b]` at `positions[b]`, and reads the slots `read` up to its own position.
    All of `positions` lie in `extent`. `windows` says how many positions a token sees in each layer.
    """

    def __init__(
        self,
        cache: KVCache,
        windows: Sequence[int],
        write: Tensor,
        positions: Tensor,
        read: slice | Tensor,
        extent: slice,
    ) -> None:
        self._cache, self._windows, self._read, self._extent = cache, windows, read, extent
        self._write_at = (write[:, None], slice(None), positions)
        self._positions = positions
        self._masks: dict[int, Tensor] = {}  # by window

    def write_kv(self, layer: int, k: Tensor, v: Tensor) -> None:
        for cached, new in zip(self._cache[layer], (k, v), strict=True):
            cached[self._write_at] = new.transpose(1, 2).to(cached.dtype)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.write_kv(layer, k, v)
        window = self._windows[layer]
        visible = slice(max(0, self._extent.start + 1 - window), self._extent.stop)
        keys, values = (cached[:, :, visible][self._read].to(q.dtype) for cached in self._cache[layer])
        # Grouped-query attention, with the query heads of one KV head folded into the query positions.
        # Each KV head is then read once, and no fused kernel has to accept a mask with grouped heads.
        group = q.shape[1] // k.shape[1]
        folded = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
        if window not in self._masks:
            query_positions = self._positions.repeat(1, group)[:, None, :, None]
            key_positions = torch.arange(visible.start, visible.stop, device=q.device)
            hidden = key_positions > query_positions
            if window < visible.stop:
                hidden |= key_positions <= query_positions - window
            self._masks[window] = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -torch.inf)
        return F.scaled_dot_product_attention(folded, keys, values, self._masks[window]).reshape(q.shape)


class PrefillView(CacheView):
    """For rows of equal length that start at position 0, plain causal attention does half the work."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._windows[layer] < self._extent.stop:
            return super().attend(layer, q, k, v)
        self.write_kv(layer, k, v)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])


class TorchBackend(Backend):
    """Runs `model` as it is given, which should be in eval mode.

    The KV cache restates attention, so it would hide an edit to the model's own. For an edited model, the
    slots hold tokens instead, and each step runs the whole sequence just as training does.
    """

    def __init__(self, model: Transformer, *, threads: int | None = None) -> None:
        self.model, self.config = model, model.config
        parameter = next(model.parameters())
        self.device, self.dtype = parameter.device, parameter.dtype
        self.cache: KVCache = []
        self.windows = [attention_window(self.config, layer) for layer in range(self.config.n_layer)]
        self.history: Tensor | None = None  # [slots, length]: the cached tokens, if the model looks back
        self.slots = self.length = 0
        self._threads, self._pid = threads, getpid()
        self._sequences: defaultdict[int, list[int]] = defaultdict(list)
        self.uses_cache = _cache_is_faithful(model)
        if not self.uses_cache:
            logger.warning("Running the edited model without a KV cache, so generation is slow.")
            self.step_tokens = max(self.step_tokens, 1024)  # each chunk of a prompt runs all of it again

    @torch.no_grad()
    def reserve(self, slots: int, length: int) -> None:
        if not self.uses_cache or (slots <= self.slots and length <= self.length):
            return
        shape = (slots, self.config.n_kv_head, length, self.config.head_dim)
        with limited_threads(self._threads):
            for layer in range(self.config.n_layer):  # one at a time, so that two whole caches never coexist
                # Zeros, because attention multiplies masked entries by 0, which would not remove a NaN.
                keys, values = (torch.zeros(shape, device=self.device, dtype=self.dtype) for _ in range(2))
                if layer == len(self.cache):
                    self.cache.append((keys, values))
                    continue
                for new, old in zip((keys, values), self.cache[layer], strict=True):
                    new[: self.slots, :, : self.length] = old[:slots, :, :length]
                self.cache[layer] = (keys, values)
            if looks_back(self.config):
                history = torch.zeros((slots, length), device=self.device, dtype=torch.int64)
                if self.history is not None:
                    history[: self.slots, : self.length] = self.history[:slots, :length]
                self.history = history
        self.slots, self.length = slots, length

    def reset(self) -> None:
        self.cache, self.history, self.slots, self.length = [], None, 0, 0
        if self._pid != getpid():  # OpenMP hangs in a forked child that asks for its parent's threads
            self._threads = 1

    @torch.no_grad()
    def copy(self, source: int, target: int, length: int) -> None:
        self._sequences[target] = self._sequences[source][:length]
        with limited_threads(self._threads):
            for layer in self.cache:
                for cached in layer:
                    cached[target, :, :length] = cached[source, :, :length]
            if self.history is not None:
                self.history[target, :length] = self.history[source, :length]

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        with limited_threads(self._threads):
            return self.logits(spans).float().cpu().numpy()

    def sample(self, spans: Sequence[Span], samplers: Sequence[Sampler], vocab: int) -> Draws:
        """With no filter, torch draws the tokens that the CPU's sampler would, and needs no compiling.

        So a training run never waits for Numba to show a sample.
        """
        if any(sampler.needs_host or sampler.sampling.has_filters for sampler in samplers):
            return self.sample_on_host(spans, samplers, vocab)
        logits = torch.from_numpy(self.forward(spans)[:, :vocab])
        with limited_threads(self._threads):
            draws = sample_rows(logits, samplers)
        return lambda: draws

    def logits(self, spans: Sequence[Span]) -> Tensor:
        """What `forward` returns, left on the device."""
        return self.eager_logits(spans)

    @torch.no_grad()
    def eager_logits(self, spans: Sequence[Span], dtype: torch.dtype | None = None) -> Tensor:
        limit = MAX_INNER_SIZE.get(self.device.type)
        if limit and any(span.start + len(span.tokens) > limit for span in spans):
            raise SlmError(
                f"Attention over more than {limit:,} tokens is wrong on this GPU. Use --device cpu."
            )
        if not self.uses_cache:
            return self.model.logits(torch.cat([self._uncached_hidden(span) for span in spans]))
        groups = defaultdict(list)  # of spans within a factor of two in length, so that padding is cheap
        for span in sorted(spans, key=lambda span: span.slot):
            groups[len(span.tokens).bit_length()].append(span)
        hidden = {}
        for group in groups.values():
            for span, row in zip(group, self._cached_hidden(group, dtype), strict=True):
                hidden[span.slot] = row[len(span.tokens) - span.outputs : len(span.tokens)]
        return self.model.logits(torch.cat([hidden[span.slot] for span in spans]))

    def _cached_hidden(self, spans: Sequence[Span], dtype: torch.dtype | None) -> Tensor:
        width = max(len(span.tokens) for span in spans)
        # A short row is padded with its last token at the same position, which stores the same thing again.
        offsets = np.minimum(np.arange(width), [[len(span.tokens) - 1] for span in spans])
        ids = [np.asarray(span.tokens, np.int64)[row] for span, row in zip(spans, offsets, strict=True)]
        places = offsets + np.array([[span.start] for span in spans])
        tokens, positions = torch.from_numpy(np.stack([ids, places])).to(self.device)
        slots = torch.tensor([span.slot for span in spans], device=self.device)
        first, last = spans[0].slot, spans[-1].slot
        read = slice(first, last + 1) if last - first + 1 == len(spans) else slots  # a slice is not a copy
        from_start = all(span.start == 0 and len(span.tokens) == width for span in spans)
        kind = PrefillView if from_start else CacheView
        extent = slice(int(places.min()), int(places.max()) + 1)
        view = kind(self.cache, self.windows, slots, positions, read, extent)
        earlier_ids = self._update_history(tokens, positions, slots)
        with attention_kernels(self.device):
            return self.model.hidden(
                tokens, positions, attention_impl=view, dtype=dtype, earlier_ids=earlier_ids
            )

    def _update_history(self, tokens: Tensor, positions: Tensor, slots: Tensor) -> list[Tensor]:
        """Record the tokens [B, T] in their slots [B], and return the model's `earlier_ids` for them."""
        if self.history is None:
            return []
        self.history[slots[:, None], positions] = tokens
        places = [positions - back for back in range(1, LOOK_BACK + 1)]
        return [self.history[slots[:, None], place.clamp(min=0)] * (place >= 0) for place in places]

    def _uncached_hidden(self, span: Span) -> Tensor:
        sequence = self._sequences[span.slot]
        sequence[span.start :] = span.tokens
        if not span.outputs:
            return torch.empty((0, self.config.n_embd), device=self.device, dtype=self.dtype)
        with attention_kernels(self.device):
            return self.model.hidden(torch.tensor([sequence], device=self.device))[0, -span.outputs :]


@torch.no_grad()
def _cache_is_faithful(model: Transformer) -> bool:
    """True if the model is unedited, or edited only in a feed-forward layer that treats each token alone."""
    changed = changed_definitions()
    if changed != {"layers.FeedForward"}:
        return not changed
    generator = torch.Generator().manual_seed(0)
    x = torch.randn((2, 64, model.config.n_embd), generator=generator).to(model.head_weight.device)
    for block in model.blocks:
        ffn = block.get_submodule("ffn")
        if not torch.allclose(ffn(x)[-1:, -1:], ffn(x[-1:, -1:]), rtol=1e-3, atol=1e-4):
            return False
    return True
