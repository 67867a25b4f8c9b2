"""One recorded run of a Pyro program, with the auxiliary sites of `obs_mask=` identified."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

import pyro
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyromix.sampling.messages import Site

if TYPE_CHECKING:
    from pyro.poutine.runtime import Message

type Program = Callable[[], object]

OBSERVED_SUFFIX = "_observed"
IMPUTED_SUFFIX = "_unobserved"


class StopProgram(Exception):
    """Ends a run of the program once a handler has all the sites that it needs."""


class SiteHandler(Messenger):
    """An effect handler for sample sites. `StopProgram` raised inside it ends the run without an error."""

    def prepare_site(self, site: Site) -> None:
        """Called before a site without a value is sampled."""

    def record_site(self, site: Site) -> None:
        """Called once the site has its value."""

    def run(self, program: Program) -> None:
        """Run `program` under this handler."""
        try:
            with self:
                program()
        except StopProgram:
            pass

    def _pyro_sample(self, msg: Message) -> None:
        self.prepare_site(cast(Site, msg))

    def _pyro_post_sample(self, msg: Message) -> None:
        self.record_site(cast(Site, msg))


class SiteRecorder(SiteHandler):
    """Records sample sites in the order of execution. Sites named in `values` take those values.

    Attributes:
        sites: Every sample site except the indices of plates.
        subsampled_plates: The names of the plates that subsample.
        obs_mask_names: The names of the `pyro.sample` statements that pass `obs_mask=`.
    """

    def __init__(self, values: Mapping[str, Tensor] | None = None) -> None:
        self.values = values or {}
        self.sites: dict[str, Site] = {}
        self.subsampled_plates: list[str] = []
        self.obs_mask_names: list[str] = []

    def prepare_site(self, site: Site) -> None:
        if site["name"] in self.values:
            site["value"] = self.values[site["name"]]

    def record_site(self, site: Site) -> None:
        name = site["name"]
        if site_is_subsample(cast("Message", site)):
            if len(site["value"]) != site["fn"].size:  # type: ignore[attr-defined]
                self.subsampled_plates.append(name)
            return
        if name in self.sites:
            raise ValueError(f"The model has several sample sites named {name!r}: give each its own name.")
        self.sites[name] = site
        infer = get_obs_mask_infer(name, OBSERVED_SUFFIX)
        if infer is not None:
            self.obs_mask_names.append(name.removesuffix(OBSERVED_SUFFIX))
            site["infer"] = infer | site["infer"]


def get_obs_mask_infer(name: str, suffix: str) -> dict[str, object] | None:
    """The `infer=` of the running `pyro.sample(obs_mask=...)` whose auxiliary site is `name`, or None.

    Pyro does not pass `infer=` on to the auxiliary sites, so only the call's frame still holds it.
    """
    frame = inspect.currentframe() if name.endswith(suffix) else None
    while frame is not None:
        if frame.f_code is pyro.sample.__code__ and frame.f_locals["obs_mask"] is not None:
            return dict(frame.f_locals["infer"] or {})
        frame = frame.f_back
    return None
