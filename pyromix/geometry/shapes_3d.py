"""Kendall's space of three-dimensional shapes, computed on horizontal lifts to the preshape sphere.

In the comments X is a preshape matrix (landmarks - 1, 3). A matrix V is horizontal at X if it is orthogonal
to X and XᵀV is symmetric. Horizontal great circles project to geodesics.
"""

import math

import torch
from scipy.special import roots_sh_legendre
from torch import Tensor

from pyromix.geometry.arrays import TOLERANCE, OffManifold, check_integer, is_differentiated
from pyromix.geometry.functions import (
    cosine,
    cotc,
    create_identity,
    dot,
    from_complement_basis,
    normalize,
    scale_to_angle,
    sinc,
    squared_norm,
    to_complement_basis,
    vector_norm,
    versine,
)
from pyromix.geometry.intrinsic import DistanceExpansion, Operator
from pyromix.geometry.landmarks import ShapeSpace
from pyromix.geometry.matrices import solve_procrustes
from pyromix.geometry.ode import integrate_unit_interval
from pyromix.geometry.rigid import to_axial_vector, to_skew_matrix
from pyromix.geometry.sphere import compute_sphere_volume

PROCRUSTES_ITERATIONS = 3
VOLUME_NODE_COUNT = 200


def _to_matrix(flat: Tensor) -> Tensor:
    return flat.unflatten(-1, (flat.shape[-1] // 3, 3))


def _multiply_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return AᵀB (..., 3, 3) for flattened matrices."""
    return _to_matrix(a).mT @ _to_matrix(b)


def _multiply_right(flat: Tensor, matrix: Tensor) -> Tensor:
    return (_to_matrix(flat) @ matrix).flatten(-2)


def _solve_sylvester(symmetric: Tensor, matrix: Tensor) -> Tensor:
    """Return the skew matrix A (..., 3, 3) with SA + AS = matrix - matrixᵀ, where S is `symmetric`."""
    trace = symmetric.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    # The ridge keeps the result finite on the cut locus, where the system is singular.
    system = (trace * (1 + 1e-15) + 1e-30) * create_identity(3, symmetric) - symmetric
    inverse = torch.linalg.inv_ex(system)[0]
    return to_skew_matrix((inverse @ to_axial_vector(matrix).unsqueeze(-1))[..., 0])


def _find_rotation(source: Tensor, target: Tensor) -> Tensor:
    """Return the rotation R (..., 3, 3) that minimizes |source R - target|.

    The SVD has no derivative at repeated singular values, so two zero-valued Newton steps supply the first
    and second derivatives.
    """
    cross_product = _multiply_transposed(source, target)
    rotation = solve_procrustes(cross_product.detach())
    if is_differentiated(cross_product):
        for _ in range(2):
            aligned = rotation.mT @ cross_product
            skew = _solve_sylvester((aligned + aligned.mT) / 2, aligned)
            skew = skew - skew.detach()
            rotation = rotation @ (create_identity(3, skew) + skew + skew @ skew / 2)
    return rotation


def _compute_poles(p: Tensor) -> list[Tensor]:
    """Return the four unit vectors whose successive complements remove X and its three rotation tangents."""
    poles = [p]
    for skew in to_skew_matrix(create_identity(3, p)):
        poles.append(normalize(_to_coordinates(poles, _multiply_right(p, skew))))
    return poles


def _to_coordinates(poles: list[Tensor], vector: Tensor) -> Tensor:
    for pole in poles:
        vector = to_complement_basis(pole, vector)
    return vector


def _from_coordinates(poles: list[Tensor], coordinates: Tensor) -> Tensor:
    for pole in reversed(poles):
        coordinates = from_complement_basis(pole, coordinates)
    return coordinates


def _evaluate_geodesic(p: Tensor, velocity: Tensor, time: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return the position and the velocity, at `time`, of the great circle from p."""
    squared_speed = squared_norm(velocity)
    cos = cosine(time**2 * squared_speed)
    scaled_sin = time * sinc(time**2 * squared_speed)
    return cos * p + scaled_sin * velocity, cos * velocity - squared_speed * scaled_sin * p


def _create_radial_operator(c: Tensor, transverse_factor: Tensor) -> Operator:
    """Return the operator that keeps the component along c and scales the rest by `transverse_factor`."""
    direction = normalize(c)
    return lambda u: transverse_factor * u + (1 - transverse_factor) * dot(direction, u) * direction


def _compute_volume(landmark_count: int) -> float:
    """Integrate the reciprocal volume of the rotation orbits over the preshape sphere.

    The integral is over the singular values (1, a, ab) / norm of X, for a and b in (0, 1).
    """
    nodes, weights = map(torch.from_numpy, roots_sh_legendre(VOLUME_NODE_COUNT))
    a, b = torch.meshgrid(nodes, nodes, indexing="ij")
    unnormalized = torch.stack([torch.ones_like(a), a, a * b], -1)
    squared = normalize(unnormalized).square()
    log_density = (
        (squared - squared.roll(1, -1)).abs().log().sum(-1)
        + (landmark_count - 4) / 2 * squared.log().sum(-1)
        + (torch.outer(weights, weights) * a / vector_norm(unnormalized) ** 3).log()
    )
    orbit_volumes = 8 * math.pi**2 * (1 - squared).prod(-1).sqrt()
    mean_reciprocal = float(log_density.flatten().softmax(0) @ orbit_volumes.flatten().reciprocal())
    return compute_sphere_volume(3 * landmark_count - 4) * mean_reciprocal


class KendallShapes3D(ShapeSpace):
    """Configurations of landmarks, of shape (landmarks, 3), up to position, size and rotation.

    Points and tangent vectors follow the conventions of `KendallShapes`. A mirror image is a different shape.
    Collinear configurations are singular and are rejected; the curvature is unbounded near them.
    """

    injectivity_radius = 0.0
    max_curvature = math.inf
    is_locally_symmetric = False

    def __init__(self, landmarks: int) -> None:
        landmark_count = check_integer(landmarks, "landmarks", minimum=4)
        super().__init__(landmark_count, 3)
        self.dim = 3 * landmark_count - 7
        self.volume = _compute_volume(landmark_count)

    def home(self) -> Tensor:
        # A Fibonacci lattice on the sphere, which is far from collinear.
        indices = torch.arange(self.shape[0], dtype=torch.float64)
        heights = 1 - (2 * indices + 1) / self.shape[0]
        angles = indices * math.pi * (3 - math.sqrt(5))
        radii = (1 - heights.square()).sqrt()
        return self.encode(torch.stack([radii * angles.cos(), radii * angles.sin(), heights], -1))

    def encode(self, x: Tensor) -> Tensor:
        p = super().encode(x)
        is_collinear = torch.linalg.svdvals(_to_matrix(p.detach()))[..., 1] <= TOLERANCE
        if is_collinear.any():
            raise OffManifold(is_collinear.nonzero()[0].tolist(), "its landmarks are collinear")
        return p

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        return _to_coordinates(_compute_poles(p), self._center_landmarks(v))

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return self.decode(_from_coordinates(_compute_poles(p), c))

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        return normalize(_evaluate_geodesic(p, _from_coordinates(_compute_poles(p), c))[0])

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        aligned = _multiply_right(q, _find_rotation(q, p))
        c = scale_to_angle(_to_coordinates(_compute_poles(p), aligned - p), dot(p, aligned))
        return c - (p == q).all(-1, keepdim=True) * c.detach()  # exactly zero for equal states

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        poles = _compute_poles(p)
        velocity = _from_coordinates(poles, c)

        def compute_derivative(time: float, vector: Tensor) -> Tensor:
            # A parallel vector changes only along X and the rotation tangents XA, so as to stay horizontal.
            position, tangent = _evaluate_geodesic(p, velocity, time)
            gram = _multiply_transposed(position, position)
            skew = _solve_sylvester(gram, _multiply_transposed(vector, tangent))
            return _multiply_right(position, skew) - dot(vector, tangent) * position

        initial = torch.broadcast_tensors(_from_coordinates(poles, u), velocity)[0]
        return self._to_end_coordinates(p, velocity, q, integrate_unit_interval(compute_derivative, initial))

    def _to_end_coordinates(self, p: Tensor, velocity: Tensor, q: Tensor, vector: Tensor) -> Tensor:
        """Express a vector at the end of the great circle from p in the frame at q, the same shape."""
        end, _ = _evaluate_geodesic(p, velocity)
        return _to_coordinates(_compute_poles(q), _multiply_right(vector, _find_rotation(end, q)))

    def differentiate_exp(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        # The horizontal part of the preshape sphere's differential.
        poles = _compute_poles(p)
        velocity = _from_coordinates(poles, c)
        squared_distance = squared_norm(c)
        apply_jacobi = _create_radial_operator(c, sinc(squared_distance))
        vector = _from_coordinates(poles, apply_jacobi(u))
        vector = vector - dot(c, u) * (versine(squared_distance) * velocity + sinc(squared_distance) * p)
        return self._to_end_coordinates(p, velocity, q, vector)

    def create_distance_hessian(self, p: Tensor, c: Tensor) -> Operator:
        # The preshape sphere's Hessian, minus the decrease from realigning the other point.
        poles = _compute_poles(p)
        velocity = _from_coordinates(poles, c)
        squared_distance = squared_norm(c)
        cross_product = _multiply_transposed(p, _evaluate_geodesic(p, velocity)[0])
        apply_sphere_hessian = _create_radial_operator(c, cotc(squared_distance))

        def apply_hessian(u: Tensor) -> Tensor:
            skew = _solve_sylvester(
                cross_product, _multiply_transposed(velocity, _from_coordinates(poles, u))
            )
            realignment = _to_coordinates(poles, _multiply_right(velocity, skew))
            return apply_sphere_hessian(u) - sinc(squared_distance) * realignment

        return apply_hessian

    def compute_cut_time(self, c: Tensor) -> Tensor:
        # An upper bound from the diameter; the exact time depends on the base point.
        return math.pi / 2 / vector_norm(c).clamp(min=1e-100)

    def expand_distances(self, p: Tensor, points: Tensor) -> DistanceExpansion:
        offsets = self.offset(p, points)
        squared_distances = squared_norm(offsets)
        eigenvalues = torch.linalg.eigvalsh(_multiply_transposed(p, self.step(p, offsets)))
        min_eigenvalue_sum = eigenvalues[..., :2].sum(-1, keepdim=True).clamp(min=1e-12)
        convexity = cotc(squared_distances) - squared_distances * sinc(squared_distances) / min_eigenvalue_sum
        return DistanceExpansion.from_hessians(offsets, self.create_distance_hessian(p, offsets), convexity)

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        # Generalized Procrustes analysis, from the first point.
        mean = points[0]
        for _ in range(PROCRUSTES_ITERATIONS):
            aligned = _multiply_right(points, _find_rotation(points, mean))
            mean = normalize(torch.tensordot(weights, aligned, 1))
        return mean
