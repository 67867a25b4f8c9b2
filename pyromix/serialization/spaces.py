"""A built-in manifold as JSON, and the manifold that it rebuilds."""

from typing import Any

from pyromix.serialization.container import Json
lazy from pyromix import geometry


def describe_space(space: geometry.Manifold) -> Json | None:
    """None for a learned manifold or a user's own, and for a product that has such a factor."""
    name = type(space).__name__
    if getattr(geometry, name, None) is not type(space) or isinstance(space, geometry.LearnedManifold):
        return None
    arguments = [describe_space(x) if isinstance(x, geometry.Manifold) else x for x in space.arguments]
    return None if None in arguments else {"name": name, "arguments": arguments}


def rebuild_space(description: Json) -> geometry.Manifold:
    if description["name"] not in geometry.__all__:
        raise ValueError(f"The file names the unknown space {description['name']!r}.")
    arguments: list[Any] = [rebuild_space(x) if isinstance(x, dict) else x for x in description["arguments"]]
    return getattr(geometry, description["name"])(*arguments)
