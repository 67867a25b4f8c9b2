"""Two modes on a great circle. Their mean lies far from both, and tangent PCA follows it; BSA does not."""

import numpy as np
from figures import create_parser, label_map, save_figure, to_longitude_latitude, to_unit_vectors
from matplotlib.figure import Figure

from pyromix import geometry, stats


def main() -> None:
    output_path = create_parser(__doc__, "bimodal").parse_args().out
    sphere = geometry.Sphere(2)
    rng = np.random.default_rng(0)
    points = to_unit_vectors(np.repeat([-86, 86], 150) + rng.normal(0, 32, 300), rng.normal(0, 3, 300))
    fits = {
        "Tangent PCA": stats.TangentPCA(sphere, n_components=1),
        "Free BSA": stats.BarycentricSubspaceAnalysis(sphere, n_components=1),
        "Sample-limited BSA": stats.BarycentricSubspaceAnalysis(sphere, n_components=1, sample_limited=True),
    }
    figure = Figure((13, 3.1), layout="constrained")
    uniform_points = sphere.project(rng.normal(size=(3000, 3)))
    for axes, (name, fit) in zip(figure.subplots(1, 3), fits.items(), strict=True):
        title = f"{name}: {-fit.fit(points).score(points):.3f} rad² unexplained"
        print(title)
        markers = fit.mean_ if isinstance(fit, stats.TangentPCA) else fit.references_
        axes.plot(*to_longitude_latitude(points), ".", color="0.55", markersize=4, label="data")
        axes.plot(
            *to_longitude_latitude(fit.project(uniform_points)),
            ".",
            markersize=1.5,
            label="fitted great circle",
        )
        axes.plot(
            *to_longitude_latitude(markers),
            "*",
            color="C3",
            markersize=12,
            label="Fréchet mean, or references",
        )
        label_map(axes, title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save_figure(figure, output_path)


if __name__ == "__main__":
    main()
