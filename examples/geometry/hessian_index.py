"""The index of the weighted variance's Hessian over the affine span of three points.

The span is the whole surface. Only the part of index 0 is made of local minima: the Karcher subspace.
"""

import numpy as np
from figures import create_parser, label_map, save_figure, to_longitude_latitude, to_unit_vectors
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from pyromix import geometry, stats

STYLE = {"cmap": ListedColormap(["#f3efe0", "#74a9cf", "#1c3f66"]), "vmin": -0.5, "vmax": 2.5}
MARKER_STYLE = {"marker": "*", "color": "C3", "markersize": 12, "linestyle": ""}


def main() -> None:
    output_path = create_parser(__doc__, "hessian_index").parse_args().out
    figure = Figure((13, 3.2), layout="constrained")
    *maps, plane = figure.subplots(1, 3, width_ratios=[2, 2, 1])
    sphere = geometry.Sphere(2)
    grid = np.meshgrid(np.linspace(-180, 180, 360), np.linspace(-90, 90, 180))
    triangles = {"close": ([-30, 30, 0], [-15, -15, 30]), "far apart": ([-100, 70, 10], [-20, -30, 55])}
    for axes, (name, corners) in zip(maps, triangles.items(), strict=True):
        references = to_unit_vectors(*corners)
        index = stats.AffineSpan(sphere, references).index(to_unit_vectors(*grid))
        area_fraction = np.average(index == 0, weights=np.cos(np.radians(grid[1])))
        print(f"Sphere, references {name}: the Karcher subspace covers {area_fraction:.0%}")
        axes.pcolormesh(*grid, index, **STYLE)
        axes.plot(*to_longitude_latitude(references), **MARKER_STYLE)
        label_map(axes, f"Sphere, references {name}")
    space = geometry.Hyperboloid(2)
    grid = np.meshgrid(*[np.linspace(-6, 6, 200)] * 2)
    corners = np.array([[-2.0, -1.2], [2.0, -1.2], [0.0, 2.2]])
    references, points = (
        space.exp(space.origin, space.from_coordinates(space.origin, c))
        for c in (corners, np.stack(grid, -1))
    )
    mesh = plane.pcolormesh(*grid, stats.AffineSpan(space, references).index(points), **STYLE)
    plane.plot(*corners.T, **MARKER_STYLE)
    plane.set(
        title="Hyperbolic plane", xlabel="Normal coordinate 1", ylabel="Normal coordinate 2", aspect="equal"
    )
    figure.colorbar(mesh, ticks=[0, 1, 2], label="Index of the Hessian", shrink=0.8)
    save_figure(figure, output_path)


if __name__ == "__main__":
    main()
