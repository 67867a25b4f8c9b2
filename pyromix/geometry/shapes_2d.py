"""Kendall's space of planar shapes, which is complex projective space. States are complex vectors."""

import math

import torch
from torch import Tensor

from pyromix.geometry.arrays import check_integer
from pyromix.geometry.functions import (
    cosine,
    dot,
    from_complement_basis,
    normalize,
    scale_to_angle,
    sinc,
    squared_norm,
    to_complement_basis,
)
from pyromix.geometry.intrinsic import Jacobi, create_aligned_basis
from pyromix.geometry.landmarks import ShapeSpace
from pyromix.geometry.sphere import follow_great_circle, transport_along_great_circle


def _to_complex(pairs: Tensor) -> Tensor:
    return torch.complex(pairs[..., 0::2], pairs[..., 1::2])


def _to_real(numbers: Tensor) -> Tensor:
    return torch.stack([numbers.real, numbers.imag], -1).flatten(-2)


class KendallShapes(ShapeSpace):
    """Planar configurations of landmarks, of shape (landmarks, 2), up to position, size and rotation.

    Any configuration represents its shape, so raw landmarks can be passed. Points come back centered and of
    unit size. Tangent vectors at x are horizontal vectors at `project(x)`, which keeps the rotation of x.
    """

    injectivity_radius = math.pi / 2
    max_curvature = 4.0

    def __init__(self, landmarks: int) -> None:
        k = check_integer(landmarks, "landmarks", minimum=3)
        super().__init__(k, 2)
        self.dim = 2 * k - 4
        self.volume = math.exp((k - 2) * math.log(math.pi) - math.lgamma(k - 1))
        self.constant_curvature = 4.0 if k == 3 else None

    def home(self) -> Tensor:
        angles = torch.arange(self.shape[0], dtype=torch.float64) * (2 * math.pi / self.shape[0])
        return self.encode(torch.stack([angles.cos(), angles.sin()], -1))

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        return _to_real(to_complement_basis(_to_complex(p), _to_complex(self._center_landmarks(v))))

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return self.decode(_to_real(from_complement_basis(_to_complex(p), _to_complex(c))))

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        return _to_real(follow_great_circle(_to_complex(p), _to_complex(c)))

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        base = _to_complex(p)
        target = _to_complex(q)
        overlap = dot(base, target)
        rotation = _to_complex(normalize(_to_real(overlap))).conj()
        return scale_to_angle(
            _to_real(rotation * to_complement_basis(base, target - base)), (rotation * overlap).real
        )

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        base = _to_complex(p)
        velocity = _to_complex(c)
        target = _to_complex(q)
        end = cosine(squared_norm(c)) * base + sinc(squared_norm(c)) * from_complement_basis(base, velocity)
        return _to_real(
            to_complement_basis(
                target, dot(end, target) * transport_along_great_circle(base, velocity, _to_complex(u))
            )
        )

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        # The full Procrustes mean, aligned to the first point.
        z = _to_complex(points)
        moment = torch.einsum("n,n...i,n...j->...ij", weights.to(z.dtype), z, z.conj())
        mean = torch.linalg.eigh(moment).eigenvectors[..., -1]
        return _to_real(mean * _to_complex(normalize(_to_real(dot(mean, z[0])))))

    def jacobi(self, c: Tensor) -> Jacobi:
        curvatures = c.new_tensor([0, 4] + [1] * (self.dim - 2))
        to_basis, from_basis = create_aligned_basis(_to_complex(c))
        return Jacobi(
            squared_norm(c) * curvatures,
            lambda u: _to_real(to_basis(_to_complex(u))),
            lambda a: _to_real(from_basis(_to_complex(a))),
        )
