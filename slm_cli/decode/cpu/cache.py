"""The keys and values of every slot, in the blocks that `kernels.attention` describes."""

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.decode.cpu.layout import GROUP, GROUP_BYTES, padded, zeros


class KVCache:
    """Early positions of all layers come first, so a slot takes memory only as far as it is filled."""

    def __init__(self, config: ModelConfig, format: str) -> None:
        self.format = format
        head_bytes = 2 * padded(config.head_dim) * GROUP_BYTES[format]
        self.layer_bytes = config.n_kv_head * head_bytes
        heads = config.n_layer * config.n_kv_head
        # An odd stride avoids conflict misses: one head's blocks then fall in different sets of a CPU cache.
        self.block_bytes = (heads if heads % 2 else heads + 1) * head_bytes
        self.length = 0
        self.filled: list[int] = []
        self.addresses: list[int] = []
        self._slots: list[np.ndarray] = []

    def reserve(self, slots: int, length: int) -> None:
        if length > self.length:
            self.length = padded(length)
            for slot, old in enumerate(self._slots):
                self._slots[slot] = new = self._new_slot()
                self.addresses[slot] = new.ctypes.data
                _copy(old, new, self.filled[slot])
        while len(self._slots) < slots:
            self._slots.append(self._new_slot())
            self.addresses.append(self._slots[-1].ctypes.data)
            self.filled.append(0)

    def copy(self, source: int, target: int, length: int) -> None:
        _copy(self._slots[source], self._slots[target], length)
        self.filled[target] = length

    def _new_slot(self) -> np.ndarray:
        return zeros(self.length // GROUP, self.block_bytes, dtype=np.uint8)


def _copy(source: np.ndarray, target: np.ndarray, length: int) -> None:
    blocks = padded(length) // GROUP
    target[:blocks] = source[:blocks]
