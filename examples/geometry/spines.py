"""The modes of variation of 307 simulated spines, each a chain of 16 rigid motions."""

from itertools import accumulate

import numpy as np
from figures import create_parser, save_figure
from matplotlib.figure import Figure

from pyromix import geometry, stats

VERTEBRA_COUNT = 16
VERTEBRA_HEIGHT = 26.0  # millimeters
SPACE = geometry.Power(geometry.SE3(length=VERTEBRA_HEIGHT), VERTEBRA_COUNT)
FRONTAL = 0  # coordinate of the rotation about x (forward)
SAGITTAL = 1  # coordinate of the rotation about y (left)
AXIAL = 5  # coordinate of the translation along z (up)


def create_true_modes() -> dict[str, np.ndarray]:
    """Four orthogonal patterns, each scaled to its standard deviation."""
    phase = np.pi * (np.arange(VERTEBRA_COUNT) + 0.5) / VERTEBRA_COUNT
    modes = {}
    for name, axis, pattern, size in [
        ("growth", AXIAL, np.ones(VERTEBRA_COUNT), 0.32),
        ("single curve", FRONTAL, np.cos(2 * phase), 0.22),
        ("double curve", FRONTAL, np.cos(3 * phase), 0.16),
        ("kyphosis", SAGITTAL, np.cos(phase), 0.10),
    ]:
        modes[name] = np.outer(size * pattern / np.linalg.norm(pattern), np.eye(6)[axis]).ravel()
    return modes


def simulate_spines(n: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    upright = np.zeros((VERTEBRA_COUNT, 6))
    upright[:, AXIAL] = 1
    upright[:, SAGITTAL] = -0.1 * np.cos(np.linspace(0.7, 4.6, VERTEBRA_COUNT))
    typical = SPACE.exp(SPACE.origin, SPACE.from_coordinates(SPACE.origin, upright.ravel()))
    changes = rng.normal(size=(n, 4)) @ list(create_true_modes().values()) + 0.015 * rng.normal(
        size=(n, SPACE.dim)
    )
    return SPACE.exp(typical, SPACE.from_coordinates(typical, changes))


def compute_vertebra_centers(spine: np.ndarray) -> np.ndarray:
    return np.array([pose[:3, 3] for pose in accumulate(spine, np.matmul, initial=np.eye(4))])


def main() -> None:
    output_path = create_parser(__doc__, "spines").parse_args().out
    pca = stats.TangentPCA(SPACE, n_components=4).fit(simulate_spines(307))
    truth = create_true_modes()
    patterns = np.array([mode / np.linalg.norm(mode) for mode in truth.values()])
    cosines = abs(SPACE.to_coordinates(pca.mean_, pca.components_) @ patterns.T)
    figure = Figure((11, 7), layout="constrained")
    grid = figure.subplots(2, 4, sharex="row", sharey=True)
    for k, column in enumerate(grid.T):
        name = list(truth)[cosines[k].argmax()]
        variance_ratio = pca.explained_variance_ratio_[k]
        print(
            f"Mode {k + 1}: {variance_ratio:.0%} of the variance; "
            f"cosine {cosines[k].max():.3f} with the true {name}"
        )
        for deviations, color, label in ((-3, "C0", "-3 SD"), (3, "C1", "+3 SD"), (0, "k", "mean")):
            x, y, z = compute_vertebra_centers(
                pca.inverse_transform(deviations * np.sqrt(pca.explained_variance_) * np.eye(4)[k])
            ).T
            for axes, horizontal in zip(column, (y, x), strict=True):
                axes.plot(horizontal, z, "o-", color=color, markersize=3, label=label)
        column[0].set(
            title=f"Mode {k + 1}, {variance_ratio:.0%}: {name}", xlabel="Left (mm)", xlim=(-240, 240)
        )
        column[1].set(xlabel="Forward (mm)", xlim=(-200, 280))
    grid[0, 0].set_ylabel("Frontal view: height (mm)")
    grid[1, 0].set_ylabel("Side view: height (mm)")
    grid[0, 0].legend(loc="lower left")
    save_figure(figure, output_path)


if __name__ == "__main__":
    main()
