"""Which parameters have their uncertainty estimated."""

from itertools import accumulate

from torch import nn

from pyromix.decoders import Linear
from pyromix.models import MixedModel, Regression
from pyromix.numerics.parameters import Role, collect_roles


def select_parameters(model: nn.Module, max_entries: int) -> tuple[list[str], list[str]]:
    """The parameters whose error is estimated, and those whose error matters but exceeds `max_entries`."""
    roles = collect_roles(model)
    sizes = {name: model.get_parameter(name).numel() for name in roles}
    if isinstance(model, MixedModel):
        groups = _group_parameters(model, roles)
    else:
        groups = [[name] for name in sorted(sizes, key=sizes.__getitem__)]
    totals = accumulate(sum(sizes[name] for name in group) for group in groups)
    selected = [
        name for group, total in zip(groups, totals, strict=True) if total <= max_entries for name in group
    ]
    return selected, [name for group in groups for name in group if name not in selected]


def _group_parameters(model: MixedModel, roles: dict[str, Role]) -> list[list[str]]:
    """Groups in order of priority. A network's hidden layers stay fixed, and so does a decoder of images."""
    decoder_parameters = set(model.decoder.parameters())
    decoder = [name for name in roles if model.get_parameter(name) in decoder_parameters]
    if isinstance(model.decoder, Linear):
        output_layer = [name for name in decoder if roles[name] is Role.FEATURE_MEAN]
    else:
        output_layer = [name for name in decoder if model.design.n_outputs in model.get_parameter(name).shape]
    structure = [name for name in roles if name not in decoder and roles[name] is Role.STRUCTURE]
    measurement = [name for name in roles if name not in decoder + structure]
    is_image = model.design.is_image
    if isinstance(model, Regression):  # its coefficients mean nothing without the decoder's
        return [structure + measurement + (decoder if is_image else output_layer)]
    return [structure, measurement + ([] if is_image else output_layer)]
