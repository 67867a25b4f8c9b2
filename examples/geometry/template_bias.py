"""The bias of a template as the noise grows, in the plane and on the sphere, and its bootstrap correction."""

import numpy as np
from figures import create_parser, save_figure
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from pyromix import geometry, stats

COPY_COUNT = 20_000
CASES = [
    (
        "Plane modulo rotations",
        stats.Rotations(geometry.Euclidean(2)),
        [1.0, 0],
        [1.0, 0],
        "Error in the radius",
    ),
    (
        "Sphere modulo axial rotations",
        stats.AxialRotations(geometry.Sphere(2)),
        [0.8, 0, 0.6],
        [0.6, 0, -0.8],
        "Error in the colatitude (rad)",
    ),
]  # each with a template, and the direction away from its orbit's center


def main() -> None:
    output_path = create_parser(__doc__, "template_bias").parse_args().out
    figure = Figure((10, 4), layout="constrained")
    noise_stds = np.linspace(0.05, 0.65, 9)
    rotations = Rotation.from_euler(
        "z", np.random.default_rng(0).uniform(0, 2 * np.pi, (COPY_COUNT, 1))
    ).as_matrix()
    for axes, (title, quotient, template, outward, label) in zip(figure.subplots(1, 2), CASES, strict=True):
        space = quotient.space
        size = len(template)
        errors = []
        for seed, noise in enumerate(noise_stds):
            copies = np.einsum(
                "nij,nj->ni",
                rotations[:, :size, :size],
                space.random_points(COPY_COUNT, noise, template, seed),
            )
            fit = stats.TemplateEstimator(quotient, noise).fit(copies)
            estimate_errors = space.log(template, quotient.align([fit.uncorrected_, fit.estimate_], template))
            errors.append(
                np.array(
                    [
                        quotient.asymptotic_bias(template, noise),
                        quotient.bias(template, noise),
                        *estimate_errors,
                    ]
                )
                @ outward
            )
        styles = {
            "--k": "bias for small noise",
            "-C0": "bias by simulation",
            "oC0": "registered mean",
            "sC1": "corrected",
        }
        for values, (style, name) in zip(np.transpose(errors), styles.items(), strict=True):
            axes.plot(noise_stds, values, style, label=name)
        axes.axhline(0, color="0.7", linewidth=0.8, zorder=0)
        axes.set(title=title, xlabel="Noise standard deviation", ylabel=label)
        axes.legend()
        print(f"{title}, noise {noise_stds[-1]}: error {errors[-1][2]:.3f}, corrected {errors[-1][3]:.3f}")
    save_figure(figure, output_path)


if __name__ == "__main__":
    main()
