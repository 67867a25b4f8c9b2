"""What the shape spaces share: the removal of position and size from landmark configurations."""

import torch
from torch import Tensor

from pyromix.geometry.arrays import OffManifold
from pyromix.geometry.functions import from_complement_basis, normalize
from pyromix.geometry.manifold import Manifold


class ShapeSpace(Manifold):
    """A quotient of the preshape sphere by rotations.

    A state is a preshape: a flattened (landmarks - 1, coordinates) matrix of unit norm, in an orthonormal
    basis of the centered configurations. It keeps the rotation of the point that it encodes.
    """

    _error_hint = "drop it"

    def __init__(self, landmark_count: int, coordinate_count: int) -> None:
        self.shape = (landmark_count, coordinate_count)
        self.arguments = (landmark_count,)
        diagonal = torch.full((landmark_count,), landmark_count**-0.5, dtype=torch.float64)
        identity = torch.eye(landmark_count - 1, dtype=torch.float64)
        self._centering_basis = from_complement_basis(diagonal, identity)

    def _center_landmarks(self, x: Tensor) -> Tensor:
        return (self._centering_basis.to(x.device) @ x).flatten(-2)

    def encode(self, x: Tensor) -> Tensor:
        centered = self._center_landmarks(x - x[..., :1, :])
        has_zero_size = (centered == 0).all(-1)
        if has_zero_size.any():
            raise OffManifold(has_zero_size.nonzero()[0].tolist(), "its landmarks coincide, so its size is 0")
        return normalize(centered)

    def decode(self, p: Tensor) -> Tensor:
        return self._centering_basis.to(p.device).T @ p.unflatten(-1, (-1, self.shape[1]))

    def nearest(self, x: Tensor) -> Tensor:
        return self.decode(self.encode_checked(x))
