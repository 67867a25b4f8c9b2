"""Geometric statistics against geomstats and pyRiemann, on one thread, in one run and at equal residual.

Every timing starts from NumPy arrays and includes the input checks. Residuals are measured by one function
for all libraries. A peer runs at the loosest tolerance that meets the residual. pyromix's means are
given that residual as their tolerance, and its other estimators run at their defaults.
The peers are optional: without them only pyromix is timed.
"""

import importlib.util
import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from common import build_parser, publish_table, time_call
from geomstats_compat import enable_geomstats_import
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits
lazy from geomstats.geometry.hyperboloid import Hyperboloid
lazy from geomstats.geometry.hypersphere import Hypersphere
lazy from geomstats.geometry.spd_matrices import SPDMatrices
lazy from geomstats.geometry.special_euclidean import SpecialEuclidean
lazy from geomstats.geometry.special_orthogonal import SpecialOrthogonal
lazy from geomstats.learning.frechet_mean import FrechetMean
lazy from geomstats.learning.geodesic_regression import GeodesicRegression
lazy from geomstats.learning.pca import TangentPCA
lazy from pyriemann.geometry.mean import mean_riemann
lazy from pyriemann.geometry.tangentspace import tangent_space

from pyromix import geometry, stats

MAX_RESIDUAL = 1e-8  # the length of the mean of the logarithms that a mean must reach
MAX_RELATIVE_EXCESS = 1e-8  # how far a regression's squared error may be above the lowest found, relatively
PEERS = [name for name in ("geomstats", "pyriemann") if importlib.util.find_spec(name)]
Solver = Callable[[float], Any]  # from a tolerance to an answer


class Task(NamedTuple):
    name: str
    run_pyromix: Callable[[], Any]
    peers: dict[str, Solver]
    residual: Callable[[Any], float]
    max_residual: float = MAX_RESIDUAL
    tolerances: tuple[float, ...] = tuple(10.0**-power for power in range(4, 19))


def sample_points(space: geometry.Manifold, n: int, spread: float | np.ndarray) -> np.ndarray:
    return space.random_points(n, spread, around=space.random_points(1, np.mean(spread), seed=1)[0])


def create_mean_residual(space: geometry.Manifold, points: np.ndarray) -> Callable[[np.ndarray], float]:
    return lambda mean: float(space.norm(mean, space.log(mean, points).mean(0)))


def create_geomstats_space(space: geometry.Manifold) -> object:
    match space:
        case geometry.Sphere():
            return Hypersphere(space.dim)
        case geometry.Hyperboloid():
            return Hyperboloid(space.dim)
        case geometry.SPD():
            return SPDMatrices(space.n)
    return SpecialOrthogonal(3, point_type="vector")


def create_geomstats_mean(peer_space: object, tol: float) -> FrechetMean:
    return FrechetMean(peer_space).set(epsilon=tol, max_iter=200)


def create_mean_tasks(space: geometry.Manifold, points: np.ndarray, label: str) -> Iterator[Task]:
    """The mean, and tangent PCA, whose residual is that of its mean."""
    means: dict[str, Solver] = {}
    components: dict[str, Solver] = {}
    if "geomstats" in PEERS:
        # geomstats is hundreds of times faster on rotation vectors than on matrices, so it gets those.
        rotations = isinstance(space, geometry.SO3)
        peer_space = create_geomstats_space(space)
        data = Rotation.from_matrix(points).as_rotvec() if rotations else points

        def solve(tol: float, pca: bool) -> np.ndarray:
            mean = create_geomstats_mean(peer_space, tol).fit(data).estimate_
            if pca:
                TangentPCA(peer_space, n_components=2).fit(data, base_point=mean)
            return Rotation.from_rotvec(mean).as_matrix() if rotations else mean

        means["geomstats"] = partial(solve, pca=False)
        components["geomstats"] = partial(solve, pca=True)
    if "pyriemann" in PEERS and isinstance(space, geometry.SPD):
        means["pyRiemann"] = lambda tol: mean_riemann(points, tol=tol, maxiter=200)

        def run_pyriemann_pca(tol: float) -> np.ndarray:
            mean = means["pyRiemann"](tol)
            PCA(2).fit(tangent_space(points, mean))
            return mean

        components["pyRiemann"] = run_pyriemann_pca
    residual = create_mean_residual(space, points)
    yield Task(
        f"Mean, {label}",
        lambda: stats.FrechetMean(space, tol=MAX_RESIDUAL).fit(points).estimate_,
        means,
        residual,
    )
    yield Task(
        f"Tangent PCA, {label}", lambda: stats.TangentPCA(space, 2).fit(points).mean_, components, residual
    )


def create_regression_task() -> Task:
    space = geometry.Sphere(2)
    times = np.linspace(-0.5, 0.5, 100)
    base = space.random_points(1, seed=1)[0]
    line = space.exp(base, space.from_coordinates(base, np.outer(times, [1.2, 0.5])))
    points = space.random_points(1, 0.1, around=line)[0]

    def compute_squared_error(intercept: np.ndarray, slope: np.ndarray) -> float:
        start = space.project(intercept)
        return space.squared_dist(
            space.exp(start, np.outer(times, space.to_tangent(start, slope))), points
        ).mean()

    def run_pyromix(tol: float = 1e-7) -> tuple[np.ndarray, np.ndarray]:
        fit = stats.GeodesicRegression(space, tol=tol).fit(times, points)
        return fit.intercept_, fit.coef_

    def run_geomstats(tol: float) -> tuple[np.ndarray, np.ndarray]:
        model = GeodesicRegression(create_geomstats_space(space), center_X=False, initialization="frechet")
        model.optimizer.tol = tol
        model.fit(times, points)
        return model.intercept_, model.coef_

    min_error = compute_squared_error(*run_pyromix(1e-12))
    peers = {"geomstats": run_geomstats} if "geomstats" in PEERS else {}
    return Task(
        "Regression, 100 on S²",
        run_pyromix,
        peers,
        lambda fit: abs(compute_squared_error(*fit) / min_error - 1),
        MAX_RELATIVE_EXCESS,
    )


def create_spine_tasks(n: int, vertebra_count: int) -> Iterator[Task]:
    """geomstats takes one vertebra at a time, as 4 × 4 matrices (its default) or as vectors (far faster)."""
    space = geometry.Power(geometry.SE3(), vertebra_count)
    spines = sample_points(space, n, 0.1)
    vectors = np.concatenate(
        [
            Rotation.from_matrix(spines[..., :3, :3].reshape(-1, 3, 3))
            .as_rotvec()
            .reshape(n, vertebra_count, 3),
            spines[..., :3, 3],
        ],
        -1,
    )

    def run_geomstats(tol: float, form: str) -> np.ndarray:
        poses = SpecialEuclidean(3, point_type=form)
        data = spines if form == "matrix" else vectors
        means = np.stack(
            [
                create_geomstats_mean(poses, tol).fit(data[:, vertebra]).estimate_
                for vertebra in range(vertebra_count)
            ]
        )
        return means if form == "matrix" else poses.matrix_from_vector(means)

    def run_pyromix() -> np.ndarray:
        return stats.FrechetMean(space, tol=MAX_RESIDUAL).fit(spines).estimate_

    task = Task(f"Mean, {n} spines", run_pyromix, {}, create_mean_residual(space, spines))
    if "geomstats" not in PEERS:
        yield task
        return
    on_vectors = partial(run_geomstats, form="vector")
    yield task._replace(name=f"{task.name}, geomstats on vectors", peers={"geomstats": on_vectors})
    # Both forms take the same steps, so the slow one need not search for its tolerance.
    slow = {"geomstats": partial(run_geomstats, form="matrix")}
    yield task._replace(
        name=f"{task.name}, geomstats on matrices",
        peers=slow,
        tolerances=(find_loosest_tolerance(task, on_vectors).tol,),
    )


def create_tasks(quick: bool) -> Iterator[Task]:
    size_divisor = 10 if quick else 1
    for space, n, spread, name in [
        (geometry.Sphere(2), 10_000, 0.4, "on S²"),
        (geometry.Hyperboloid(2), 10_000, 0.4, "on H²"),
        (geometry.SO3(), 1000, 0.4, "rotations"),
        (geometry.SPD(3), 1000, 0.4, "SPD 3×3"),
        (geometry.SPD(28), 86, 0.15, "SPD 28×28"),
    ]:
        yield from create_mean_tasks(
            space, sample_points(space, n // size_divisor, spread), f"{n // size_divisor:,} {name}"
        )
    yield from create_spine_tasks(307 // size_divisor, 2 if quick else 16)


class Trial(NamedTuple):
    residual: float
    seconds: float
    tol: float


def find_loosest_tolerance(task: Task, solver: Solver) -> Trial:
    """The run at the loosest tolerance that meets the goal, or else the one that comes nearest."""
    trials = []
    for tol in task.tolerances:
        solution, seconds = time_call(solver, tol)
        trials.append(Trial(task.residual(solution), seconds, tol))
        if trials[-1].residual <= task.max_residual:
            break
    return min(trials)


def compare_libraries(task: Task, seconds: float) -> dict[str, Any]:
    calls = {"pyromix": task.run_pyromix}
    residuals = {"pyromix": task.residual(task.run_pyromix())}
    times: dict[str, list[float]] = {"pyromix": []}
    for name, solver in task.peers.items():
        trial = find_loosest_tolerance(task, solver)
        residuals[name] = trial.residual
        times[name] = [trial.seconds]
        if trial.seconds < seconds:
            calls[name] = partial(solver, trial.tol)
    while sum(sum(times[name]) for name in calls) < seconds or not times["pyromix"]:
        for name, call in calls.items():  # Interleaved, so that load affects all libraries equally.
            times[name].append(time_call(call)[1])
    best = {name: 1000 * min(each) for name, each in times.items()}
    row: dict[str, Any] = {"Work": task.name}
    for name in ("pyromix", "geomstats", "pyRiemann"):
        row[f"{name}, ms (residual)"] = f"{best[name]:,.1f} ({residuals[name]:.0e})" if name in best else ""
    fastest = min((best[name] for name in task.peers), default=np.nan)
    return row | {"Speed-up": round(fastest / best["pyromix"], 1)}


def time_flag_searches(quick: bool) -> pd.DataFrame:
    space = geometry.Sphere(5)
    rows = []
    for n in (30,) if quick else (100, 1000):
        points = sample_points(space, n, np.array([0.6, 0.4, 0.2, 0.1, 0.05]))
        for method in ("fbs", "pbs", "bsa"):
            model, seconds = time_call(
                stats.BarycentricSubspaceAnalysis(space, 2, method, sample_limited=True).fit, points
            )
            rows.append(
                {
                    "Sample-limited, order 2, on S⁵": f"{method.upper()}, {n:,} points",
                    "Seconds": round(seconds, 2),
                    "Exhaustive": "yes" if model.exhaustive_ else "no",
                    "Accumulated unexplained variance": model.accumulated_unexplained_variance_,
                }
            )
    return pd.DataFrame(rows)


def configure_process() -> None:
    enable_geomstats_import()
    torch.set_num_threads(1)
    threadpool_limits(1)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="geomstats|pyriemann|autograd")


def compare_regression(seconds: float) -> dict[str, Any]:
    """geomstats needs its autograd back end for this, and chooses one for a whole process."""
    os.environ["GEOMSTATS_BACKEND"] = "autograd"
    configure_process()
    return compare_libraries(create_regression_task(), seconds)


def main() -> None:
    quick = build_parser(__doc__).parse_args().quick
    seconds = 0.05 if quick else 1.5
    configure_process()
    rows = [compare_libraries(task, seconds) for task in create_tasks(quick)]
    if "geomstats" in PEERS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append(pool.apply(compare_regression, (seconds,)))
    else:
        rows.append(compare_libraries(create_regression_task(), seconds))
    publish_table("geometry", pd.DataFrame(rows), quick)
    publish_table("geometry_flags", time_flag_searches(quick), quick)


if __name__ == "__main__":
    main()
