"""The steps of `decode.fused` as launches of Triton kernels, for a fixed number of rows."""

import numpy as np
import torch
from torch import Tensor

from slm_cli.arch.tensors import tensor_table
from slm_cli.decode import fused
from slm_cli.decode.torch_backend import KVCache
from slm_cli.decode.triton.attention import Attention
from slm_cli.decode.triton.launch import NO_SLOT, Gpu, Launch
from slm_cli.decode.triton.linear import embed, linear
from slm_cli.decode.triton.lookups import add_rows, normalize
from slm_cli.decode.triton.sampler import DeviceSamplers
from slm_cli.model.arrays import copy_into
from slm_cli.model.transformer import Transformer

Row = tuple[int, int, int]
"""A token, its position and its slot."""

_PADDING = (0, 0, NO_SLOT)


class ForwardPass:
    """The buffers and launches that take one token in each row through the model.

    A decoding pass has each row in a slot of its own, and ends with the head and the sampler. Otherwise it
    is a prefill pass, which only fills the cache, and may hold many tokens of one sequence.
    """

    def __init__(
        self,
        gpu: Gpu,
        model: Transformer,
        cache: KVCache,
        history: Tensor | None,
        rope_tables: Tensor | None,
        samplers: DeviceSamplers,
        rows: int,
        decoding: bool,
    ) -> None:
        self._gpu, self._config = gpu, model.config
        self._weights: dict[str, Tensor] = dict(model.named_parameters())
        config, table = model.config, model.embed.weight
        if config.norm_offset:  # in fp32, since 16 bits would lose most of a small weight beside the 1
            names = [name for name, spec in tensor_table(config).items() if spec.role == "gain"]
            self._weights |= {name: self._weights[name].detach().float() + 1 for name in names}
        self.inputs = torch.tensor([_PADDING] * rows, dtype=torch.int32, device=table.device)
        self.results = table.new_zeros((rows, 2), dtype=torch.float32)  # token and log-probability
        # What only feeds a matrix product is kept in the weights' type, and all else in fp32.
        self.buffers = buffers = {
            name: table.new_zeros(
                (rows, width), dtype=None if name in ("attended", "hidden") else torch.float32
            )
            for name, width in fused.buffer_widths(config).items()
        }
        attention = Attention(
            gpu, config, self.inputs, buffers["qkv"], buffers["attended"], rope_tables, decoding
        )
        self.launches: list[Launch] = []
        for step in fused.body(config):
            match step:
                case fused.Embed():
                    positions = self._weight("positions")
                    self.launches.append(
                        embed(
                            self.inputs,
                            samplers.last_tokens,
                            table,
                            step.scale,
                            positions,
                            buffers["x"],
                            history,
                        )
                    )
                case fused.Normalize():
                    gain, bias = self._weights[f"{step.norm}.weight"], self._weights.get(f"{step.norm}.bias")
                    added = buffers["output"] if step.residual else None
                    self.launches.append(normalize(gpu, config, buffers["x"], added, gain, bias))
                case fused.AddRows():
                    assert history is not None
                    operands = (
                        self.inputs,
                        history,
                        self._weights[f"{step.table}.weight"],
                        buffers[step.target],
                    )
                    self.launches.append(add_rows(gpu, step, config.head_dim, *operands))
                case fused.Linear():
                    self.launches.append(self._linear(step))
                case fused.Attention():
                    gains = self._weight(step.q_norm), self._weight(step.k_norm)
                    self.launches += attention.launches(step, *cache[step.layer], *gains)
        if decoding:
            buffers["logits"] = table.new_zeros((rows, config.vocab_size), dtype=torch.float32)
            self.launches.append(self._linear(fused.head(config)))
            self.launches.append(samplers.launch(self.inputs, buffers["logits"], self.results))

    def load(self, rows: list[Row]) -> None:
        padding = [_PADDING] * (len(self.inputs) - len(rows))
        copy_into(self.inputs, np.array(rows + padding, np.int32))

    def run(self, launches: list[Launch] | None = None) -> Tensor:
        """Run all the launches, or only some, and return `results`."""
        with np.errstate(all="ignore"):  # Triton's interpreter computes in NumPy, which warns of infinities
            for launch in launches or self.launches:
                launch.run()
        return self.results

    def _linear(self, step: fused.Linear) -> Launch:
        return linear(
            self._gpu,
            self.buffers[step.source],
            self._weights[f"{step.weight}.weight"],
            self._weights.get(f"{step.weight}.bias"),
            self.buffers[step.target],
            norm=self._config.norm if step.norm else "none",
            gain=self._weight(step.norm),
            norm_bias=self._weights.get(f"{step.norm}.bias"),
            eps=self._config.norm_eps,
            activation=step.activation,
            residual=step.residual,
        )

    def _weight(self, name: str) -> Tensor | None:
        return self._weights.get(f"{name}.weight")
