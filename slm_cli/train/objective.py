"""What is minimised: the model's summed loss on one micro-batch."""

from functools import partial

import torch
from torch import Tensor, nn

from slm_cli.model.loss import ChunkLoss, chunk_loss, summed_loss
from slm_cli.model.transformer import Transformer, causal_mask


class Objective(nn.Module):
    def __init__(self, model: Transformer, dtype: torch.dtype, loss_rows: int) -> None:
        super().__init__()
        self.model, self.dtype, self.loss_rows = model, dtype, loss_rows
        self.chunk: ChunkLoss = chunk_loss

    def forward(self, inputs: Tensor, targets: Tensor, documents: Tensor | None = None) -> Tensor:
        """`documents` numbers the conversations packed in each row; none of them sees another."""
        positions = mask = None
        if documents is not None:
            mask = causal_mask(inputs) & (documents[:, None, :, None] == documents[:, None, None, :])
            positions = mask[:, 0].sum(-1) - 1
        hidden = self.model.hidden(inputs, positions, mask, dtype=self.dtype)
        return summed_loss(hidden, self.model.head_weight, targets, self.loss_rows, self.chunk)

    def compile_parts(self, backend: str = "inductor") -> None:
        """Blocks are compiled one by one and share a graph, so depth adds nothing to the wait."""
        torch._dynamo.config.optimize_ddp = False  # a block is already about one bucket
        torch._dynamo.config.recompile_limit = 64  # each fall of the micro-batch is a new shape
        compiled = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
        for block in self.model.blocks:
            block.forward = compiled(block.forward)
        self.chunk = compiled(chunk_loss)

    def recompute_activations(self) -> None:
        """Keep only each block's input, and compute the rest again in the backward pass."""
        from torch.utils.checkpoint import checkpoint

        for block in self.model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
