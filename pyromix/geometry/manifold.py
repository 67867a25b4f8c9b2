"""The public methods of a space, which validate their inputs and preserve the array type."""

import torch
from torch import Tensor

from pyromix.geometry.arrays import (
    TOLERANCE,
    Array,
    ArrayFormat,
    as_tensor,
    check_integer,
    convert_like,
    create_generator,
    sample_normal,
)
from pyromix.geometry.functions import create_identity, dot, squared_norm, vector_norm
from pyromix.geometry.intrinsic import Intrinsic


class Manifold(Intrinsic):
    """A Riemannian manifold.

    Points and tangent vectors have shape (..., *shape), and the leading axes broadcast. The base point comes
    first. NumPy arrays give NumPy arrays; tensors give tensors, with gradients.
    """

    arguments: tuple[object, ...] = ()  # those of the constructor

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.arguments))})"

    @property
    def origin(self) -> Array:
        """A reference point, as a NumPy array: zero, the identity or the like."""
        return convert_like(self.decode(self.home()))

    def exp(self, x: Array, v: Array) -> Array:
        """The end of the geodesic that leaves x with velocity v."""
        p = self.encode_checked(x)
        return convert_like(self.decode(self.step(p, self._to_checked_coordinates(p, v, "v"))), x, v)

    def log(self, x: Array, y: Array) -> Array:
        """The velocity of a shortest geodesic from x to y. Where there are several, one of them."""
        p, q = self._encode_pair(x, y)
        return convert_like(self.frame_to_vector(p, self.offset(p, q)), x, y)

    def dist(self, x: Array, y: Array) -> Array:
        """The geodesic distance. Its gradient is zero where x = y."""
        return convert_like(vector_norm(self.offset(*self._encode_pair(x, y))), x, y)

    def squared_dist(self, x: Array, y: Array) -> Array:
        """The squared distance, which has a second derivative where x = y too."""
        return convert_like(squared_norm(self.offset(*self._encode_pair(x, y)))[..., 0], x, y)

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """The inner product of two tangent vectors at x."""
        p = self.encode_checked(x)
        first = self._to_checked_coordinates(p, u, "u")
        second = self._to_checked_coordinates(p, v, "v")
        check_broadcastable(u=first.shape[:-1], v=second.shape[:-1])
        return convert_like(dot(first, second)[..., 0], x, u, v)

    def norm(self, x: Array, v: Array) -> Array:
        """The length of a tangent vector at x."""
        return convert_like(vector_norm(self._to_checked_coordinates(self.encode_checked(x), v, "v")), x, v)

    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """The parallel transport of v from x to y, along the geodesic that `log` gives."""
        p, q = self._encode_pair(x, y)
        u = self._to_checked_coordinates(p, v, "v")
        check_broadcastable(y=q.shape[:-1], v=u.shape[:-1])
        return convert_like(self.frame_to_vector(q, self.carry(p, self.offset(p, q), q, u)), x, y, v)

    def geodesic(self, x: Array, y: Array, t: Array) -> Array:
        """The geodesic with x at time 0 and y at time 1, at the times t. The axes of t come first."""
        p, q = self._encode_pair(x, y)
        velocity = self.offset(p, q)
        times = as_tensor(t, "t")
        times = times.reshape(times.shape + (1,) * velocity.ndim).to(velocity.device)
        output_format = ArrayFormat.from_arrays(x, y, t)._replace(
            is_float32=ArrayFormat.from_arrays(x, y).is_float32
        )
        return output_format(self.decode(self.step(p, times * velocity)))

    def frame(self, x: Array) -> Array:
        """An orthonormal basis of the tangent space at x, of shape (..., dim, *shape)."""
        p = self.encode_checked(x)
        return convert_like(self.frame_to_vector(p.unsqueeze(-2), create_identity(self.dim, p)), x)

    def to_coordinates(self, x: Array, v: Array) -> Array:
        """The coordinates (..., dim) of a tangent vector in `frame(x)`."""
        return convert_like(self._to_checked_coordinates(self.encode_checked(x), v, "v"), x, v)

    def from_coordinates(self, x: Array, coordinates: Array) -> Array:
        """The tangent vector with the given coordinates in `frame(x)`."""
        p = self.encode_checked(x)
        c = as_tensor(coordinates, "coordinates", (self.dim,))
        check_broadcastable(x=p.shape[:-1], coordinates=c.shape[:-1])
        return convert_like(self.frame_to_vector(p, c), x, coordinates)

    def metric_tensor(self, x: Array) -> Array:
        """The matrix G with inner(x, u, v) = uᵀGv for flattened tangent vectors."""
        p = self.encode_checked(x)
        axes = create_identity(torch.Size(self.shape).numel(), p).unflatten(-1, self.shape)
        coordinates = self.vector_to_frame(p.unsqueeze(-2), axes)
        return convert_like(coordinates @ coordinates.mT, x)

    def volume_density(self, x: Array, v: Array) -> Array:
        """The volume element at exp(x, v) in normal coordinates at x: the Jacobian determinant of exp."""
        p = self.encode_checked(x)
        return convert_like(self.compute_volume_density(p, self._to_checked_coordinates(p, v, "v")), x, v)

    def project(self, x: Array) -> Array:
        """The points of the manifold nearest to arrays of the right shape."""
        return convert_like(self.nearest(as_tensor(x, "x", self.shape)), x)

    def to_tangent(self, x: Array, v: Array) -> Array:
        """The tangent part at x of an array of the right shape."""
        p = self.encode_checked(x)
        return convert_like(
            self.frame_to_vector(p, self.vector_to_frame(p, self._validate_vector(p, v, "v"))), x, v
        )

    def check(self, x: Array) -> None:
        """Raise a ValueError that says which point is off the manifold, and by how much."""
        self.encode_checked(x)

    def random_points(self, n: int, spread: Array = 0.5, around: Array = None, seed: int = 0) -> Array:
        """Return exp(around, v), of shape (n, ..., *shape), for n normal tangent vectors v.

        `around` is the origin by default. `spread` is the standard deviation of v: a scalar, or one value for
        each axis of the frame.
        """
        p = self.home() if around is None else self.encode_checked(around, "around")
        scale = as_tensor(spread, "spread")
        check_broadcastable(spread=scale.shape, frame=(self.dim,))
        draws = sample_normal(
            check_integer(n, "n"), *p.shape[:-1], self.dim, generator=create_generator(seed)
        )
        return convert_like(self.decode(self.step(p, (scale * draws).to(p.device))), around)

    def _encode_pair(self, x: Array, y: Array) -> tuple[Tensor, Tensor]:
        p = self.encode_checked(x)
        q = self.encode_checked(y, "y")
        check_broadcastable(x=p.shape[:-1], y=q.shape[:-1])
        return p, q

    def _validate_vector(self, p: Tensor, v: Array, name: str) -> Tensor:
        vector = as_tensor(v, name, self.shape)
        check_broadcastable(**{"x": p.shape[:-1], name: vector.shape[: -len(self.shape)]})
        return vector

    def _to_checked_coordinates(self, p: Tensor, v: Array, name: str) -> Tensor:
        vector = self._validate_vector(p, v, name)
        c = self.vector_to_frame(p, vector)
        p = p.detach()
        vector = vector.detach()
        normal_norm, vector_size, point_size = (
            vector_norm(array.flatten(-len(self.shape)))
            for array in (vector - self.frame_to_vector(p, c.detach()), vector, self.decode(p))
        )
        not_tangent = normal_norm > TOLERANCE * (vector_size + point_size)
        if not_tangent.any():
            index = not_tangent.nonzero()[0].tolist()
            raise ValueError(
                f"{name}{index or ''} is not tangent to {self} at x: its normal component has length "
                f"{normal_norm[tuple(index)].item():.3g}; space.to_tangent(x, {name}) removes that."
            )
        return c


def check_broadcastable(**batch_shapes: tuple[int, ...]) -> None:
    """Raise a ValueError that names the arguments if their batch shapes do not broadcast."""
    try:
        torch.broadcast_tensors(*(torch.empty(*batch_shape, 0) for batch_shape in batch_shapes.values()))
    except RuntimeError:
        shapes = " and ".join(f"{name} {tuple(batch_shape)}" for name, batch_shape in batch_shapes.items())
        raise ValueError(
            f"The leading axes of {shapes} do not broadcast; match them or add an axis."
        ) from None
