"""Geodesic regression of the shape of rat skulls on log age (data: Vilmann, in Bookstein 1991)."""

from pathlib import Path

import numpy as np
import pandas as pd
from figures import create_parser, save_figure
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score

from pyromix import geometry, stats

COLUMNS = [f"{axis}{k}" for k in range(1, 9) for axis in "xy"]


def main() -> None:
    argument_parser = create_parser(__doc__, "rat_skulls")
    argument_parser.add_argument(
        "table", type=Path, help="rats_vilmann.csv, which data_scripts/rats.py writes"
    )
    arguments = argument_parser.parse_args()
    try:
        table = pd.read_csv(arguments.table, usecols=["rat", "day", *COLUMNS])
    except (OSError, ValueError) as error:
        argument_parser.error(str(error))
    space = geometry.KendallShapes(8)
    skulls = table[COLUMNS].to_numpy().reshape(-1, 8, 2)
    days = table["day"].to_numpy()
    ages = np.unique(table["day"])
    for name, covariate in (("age", days), ("log age", np.log(days))):
        fit = stats.GeodesicRegression(space).fit(covariate, skulls)
        held_out = cross_val_score(fit, covariate, skulls, groups=table["rat"], cv=LeaveOneGroupOut())
        print(f"On {name}: R² {fit.r2_:.3f}; for a rat left out, {held_out.mean():.3f} on average")

    figure = Figure((11, 4), layout="constrained")
    outlines, progress = figure.subplots(1, 2, width_ratios=[1.3, 1])
    logs = space.log(fit.base_point_, skulls)
    aligned = space.exp(fit.base_point_, logs)
    speed = space.norm(fit.base_point_, fit.velocity_)
    for age, color in zip(ages, colormaps["viridis"](np.linspace(0, 0.95, len(ages))), strict=True):
        outlines.plot(*aligned[days == age].reshape(-1, 2).T, ".", color=color, markersize=2.5)
        outlines.plot(*fit.predict(np.log(age))[[*range(8), 0]].T, color=color, linewidth=1, label=age)
    outlines.set(title="Landmarks and fitted outlines", xlabel="x / size", ylabel="y / size", aspect="equal")
    outlines.legend(title="Age (days)", ncols=2, loc="center", fontsize=9)
    progress.semilogx(days, space.inner(fit.base_point_, logs, fit.velocity_) / speed, ".", label="skulls")
    progress.semilogx(ages, speed * (np.log(ages) - fit.center_), "k", label=f"geodesic, R² {fit.r2_:.2f}")
    progress.set(title="Progress along the geodesic", xlabel="Age (days)", ylabel="Shape distance (rad)")
    progress.set_xticks(ages, map(str, ages))
    progress.minorticks_off()
    progress.legend()
    save_figure(figure, arguments.out)


if __name__ == "__main__":
    main()
