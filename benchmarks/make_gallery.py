"""Draw a picture of each family of presets: `python -m benchmarks.make_gallery [folder]`."""

import sys
from pathlib import Path

from xts_torch import SyntheticTSDataset
from xts_torch.plots.canvas import draw_series, grid
from xts_torch.synthetic.presets import PRESETS

# Family: the start of its presets' names, the number of columns, and the size of a panel.
FAMILIES = {
    "pairs": (("pulse_not", "sine_not", "first_not", "second_not"), 4, (2.4, 1.4)),
    "class_effects": (("amplitude", "length"), 4, (2.4, 1.3)),
    "cbf": ("cbf", 3, (3.2, 1.6)),
    "ismail": ("ismail", 4, (2.4, 1.9)),
    "timex": (("freq_shapes", "low_var", "seq_comb"), 4, (2.4, 1.6)),
}


def one_per_class(name):
    data = SyntheticTSDataset(name, 12, seed=1)
    x, y, mask = data[:]
    for label in y.unique().tolist():
        row = y.tolist().index(label)
        yield (
            f"{name.removeprefix('ismail_')}, class {label}",
            x[row],
            mask[row],
            data.decoy_masks(row),
        )


folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs/images"
for family, (prefix, n_columns, size) in FAMILIES.items():
    panels = [panel for name in PRESETS if name.startswith(prefix) for panel in one_per_class(name)]
    figure, axes = grid(len(panels) // n_columns, n_columns, size)
    for ax, (title, *sample) in zip(axes.flat, panels, strict=True):
        draw_series(ax, *sample)
        ax.set_title(title, fontsize=9)
    figure.savefig(folder / f"{family}.png", dpi=85)
