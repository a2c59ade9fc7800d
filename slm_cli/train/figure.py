"""The figure of `slm compare --plot`: a panel of validation curves for each group of comparable runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from slm_cli.errors import SlmError, UsageError
from slm_cli.files import atomic
from slm_cli.numbers import short_count
from slm_cli.settings import short_value
from slm_cli.train.experiments import Group, differing_settings
from slm_cli.train.history import RunHistory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

XAxis = Literal["tokens", "steps", "time"]

_FORMATS = (".png", ".svg", ".pdf")
_PANEL_INCHES = (6.0, 4.0)
_MOST_SETTINGS_IN_LEGEND = 2
_MOST_RUNS_WITH_TRAINING_LOSS = 6  # and with a legend inside the panel
_MOST_MARKERS = 25
# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers and dashes serve in print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS, _DASHES = "os^DvPX", ("-", "--", "-.", ":")
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.edgecolor": "none",
    "legend.framealpha": 0.85,
    "legend.fontsize": 9,
    "savefig.dpi": 200,
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # a folder's name may hold a $
}


def write_figure(path: Path, groups: Sequence[Group], x_axis: XAxis = "tokens") -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"Cannot write a figure as {path}. End its name with {' or '.join(_FORMATS)}.")
    if not groups:
        raise SlmError("None of these runs has a validation loss to plot yet. Try again after its first one.")
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise SlmError("--plot needs a package that is missing. Run: pip install matplotlib") from None

    columns = min(len(groups), 2)
    rows = math.ceil(len(groups) / columns)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows), layout="constrained")
        for number, group in enumerate(groups, start=1):
            axes = figure.add_subplot(rows, columns, number)
            _draw_panel(axes, group, x_axis)
            if len(groups) > 1:
                axes.set_title(_data_name(group), fontsize=10)
        with atomic(path) as draft:
            figure.savefig(draft)


def _draw_panel(axes: "Axes", group: Group, x_axis: XAxis) -> None:
    column, divisor, x_label = _x_scale(group, x_axis)
    settings = differing_settings(group.runs)
    is_crowded = len(group.runs) > _MOST_RUNS_WITH_TRAINING_LOSS
    names = [run.path.resolve().name for run in group.runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in group.runs]
    handles, labels, in_view = [], [], []
    for index, run in enumerate(group.runs):
        cycle, style = divmod(index, len(_COLOURS))
        for name in ("val_loss",) if is_crowded else ("loss", "val_loss"):
            # An untrained model's loss would flatten the rest. Where fine-tuning starts is of interest.
            first_step = 0 if "train.init_from" in run.settings else 1
            rows = [row for row in run.curve(name) if column in row and row["step"] >= first_step]
            x = [row[column] / divisor for row in rows]
            y = [row[name] * group.scale(run) for row in rows]
            if name == "loss":
                axes.plot(x, y, color=_COLOURS[style], linewidth=0.8, alpha=0.3)
                in_view += y[len(y) // 5 :]  # without the first plunge
                continue
            marker = _MARKERS[style] if len(rows) <= _MOST_MARKERS else ""
            dashes = _DASHES[cycle % len(_DASHES)]
            handles += axes.plot(x, y, color=_COLOURS[style], linestyle=dashes, marker=marker, markersize=4)
            labels.append(_label(run, names[index], settings))
            in_view += y[len(y) // 20 :]
    if not is_crowded:
        handles += axes.plot([], [], color="grey", linewidth=0.8, alpha=0.6)
        labels.append("training loss")

    if in_view:
        margin = 0.06 * (max(in_view) - min(in_view)) or 0.1
        axes.set_ylim(min(in_view) - margin, max(in_view) + margin)
    axes.set_xlim(left=0)
    if x_axis != "time":
        axes.xaxis.set_major_formatter(lambda value, _: short_count(value) if value.is_integer() else "")
    axes.set(xlabel=x_label, ylabel=_y_label(group))
    if is_crowded:
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=7)
    else:
        axes.legend(handles, labels)


def _x_scale(group: Group, x_axis: XAxis) -> tuple[str, float, str]:
    """The column of the metrics, what to divide it by, and the axis's label."""
    if x_axis != "time":
        return ("step", 1, "Steps") if x_axis == "steps" else ("tokens", 1, "Training tokens")
    longest = max(run.seconds for run in group.runs)
    if longest > 2 * 3600:
        return "seconds", 3600, "Training time (hours)"
    if longest > 3 * 60:
        return "seconds", 60, "Training time (minutes)"
    return "seconds", 1, "Training time (seconds)"


def _y_label(group: Group) -> str:
    first = group.runs[0]
    data = "Held-out" if first.is_held_out else "Training-set"
    if first.settings["train.task"] == "dpo":
        return f"{data} DPO loss"
    return f"{data} loss ({'bits per byte' if group.is_per_byte else 'nats per token'})"


def _label(run: RunHistory, name: str, settings: Sequence[str]) -> str:
    """The folder's name, with the settings that differ if they are few and the name does not say them."""
    values = {setting.partition(".")[2]: short_value(run.settings.get(setting)) for setting in settings}
    remarks = [f"{key} = {value}" for key, value in values.items()]
    if len(remarks) > _MOST_SETTINGS_IN_LEGEND or all(value in name for value in values.values()):
        remarks = []
    remarks += [] if run.is_finished else ["unfinished"]
    return f"{name} ({', '.join(remarks)})" if remarks else name


def _data_name(group: Group) -> str:
    settings = group.runs[0].settings
    sources = settings.get("data.val_source") or settings.get("data.source") or group.runs[0].path.name
    return ", ".join(Path(source).name for source in ([sources] if isinstance(sources, str) else sources))
