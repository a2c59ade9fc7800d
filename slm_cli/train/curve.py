"""A run's loss curve, drawn in text."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from slm_cli.train.metrics import Row

Point = tuple[float, float]  # a step and a loss

_LABEL_WIDTH = 9  # a loss, and the axis beside it
_MIN_PLOT_WIDTH = 10
_MIN_PLOT_HEIGHT = 2
_DOTS_PER_CHARACTER = 2  # across, in Braille
_BLANK = "\u2800"  # Braille without dots


def loss_curve(rows: Sequence[Row], is_held_out: bool, width: int = 69, height: int = 9) -> list[str]:
    """Training loss as a line and validation loss as crosses, in at most this many columns and lines.

    The first plunge is left out, since it would flatten the rest. Without two points or enough room, there
    are no lines at all.
    """
    import plotille

    training = [(row["step"], row["loss"]) for row in rows if "loss" in row]
    validation = [(row["step"], row["val_loss"]) for row in rows if "val_loss" in row and row["step"]]
    plot_width, plot_height = width - _LABEL_WIDTH, height - 1
    if len(training) < 2 or plot_width < _MIN_PLOT_WIDTH or plot_height < _MIN_PLOT_HEIGHT:
        return []
    last_step = max(step for step, _ in training + validation)
    training = _averaged(training, _DOTS_PER_CHARACTER * plot_width)
    shown = [loss for _, loss in training[len(training) // 25 :] + validation]
    low, high = min(shown), max(shown) + 1e-3
    canvas = plotille.Canvas(plot_width, plot_height, xmin=0, ymin=low, xmax=last_step * 1.01, ymax=high)
    for start, end in pairwise(training):
        if max(start[1], end[1]) <= high:
            canvas.line(*start, *end)
    for step, loss in validation:
        canvas.point(step, loss, marker="x")

    labels = [f"{high:.3f}", *[""] * (plot_height - 2), f"{low:.3f}"]
    plot = [line.rstrip(_BLANK) for line in canvas.plot().splitlines()]
    lines = [f"{label:>7} │{line}" for label, line in zip(labels, plot, strict=True)]
    caption = f"{'':>7} └ loss by step, to {last_step:,}"
    legend = f" (x: {'held-out' if is_held_out else 'validation, on training data'})"
    return [*lines, caption + legend if len(caption + legend) <= width else caption[:width]]


def _averaged(points: list[Point], count: int) -> list[Point]:
    """At most `count` points, each the mean of some neighbours."""
    if len(points) <= count:
        return points
    edges = [index * len(points) // count for index in range(count + 1)]
    groups = [points[start:stop] for start, stop in pairwise(edges)]
    return [(fmean(step for step, _ in group), fmean(loss for _, loss in group)) for group in groups]
