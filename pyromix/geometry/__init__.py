"""Riemannian manifolds with a common interface: classical spaces and decoder-defined manifolds."""

from pyromix.geometry.euclidean import Euclidean
from pyromix.geometry.hyperboloid import Hyperboloid
from pyromix.geometry.learned import LearnedManifold
from pyromix.geometry.manifold import Manifold
from pyromix.geometry.product import Power, Product
from pyromix.geometry.rigid import SE3, SO3
from pyromix.geometry.shapes_2d import KendallShapes
from pyromix.geometry.shapes_3d import KendallShapes3D
from pyromix.geometry.spd import SPD
from pyromix.geometry.sphere import Sphere

__all__ = [
    "SE3",
    "SO3",
    "SPD",
    "Euclidean",
    "Hyperboloid",
    "KendallShapes",
    "KendallShapes3D",
    "LearnedManifold",
    "Manifold",
    "Power",
    "Product",
    "Sphere",
]
