"""Capturing a step as a CUDA graph, for training and for decoding."""

from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[], Tensor]

_WARM_UP_STEPS = 2


def capture(step: Step) -> Step:
    """Record `step` on the current device. The result replays it, always into the same output tensor."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator_state = generator.clone_state()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):  # compiling and libraries' set-up must happen outside the capture
                step()
            # Thread-local, because other threads may use CUDA meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                output = step()
    except RuntimeError:
        generator.graphsafe_set_state(generator_state)  # a broken capture leaves the old state unusable
        raise
    finally:
        torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
