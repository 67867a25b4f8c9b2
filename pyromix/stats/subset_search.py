"""Searching among the data points for the references of a flag."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from pyromix.geometry.functions import sinc, squared_norm
from pyromix.stats.barycenters import Span
from pyromix.stats.sample import Sample

Flag = tuple[int, ...]


class SubsetSearch:
    """Caches the unexplained variance of the spans of data points; it is infinite for dependent points."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.point_count = len(sample.points)
        self._costs: dict[Flag, float] = {
            (i,): cost for i, cost in enumerate(sample.compute_moments(sample.points).tolist())
        }

    def compute_costs(self, subsets: Iterable[Flag]) -> list[float]:
        """Return the unexplained variance of each subset, batching those with the same first index."""
        keys = []
        missing: defaultdict[tuple[int, int], dict[Flag, Flag]] = defaultdict(dict)
        for subset in subsets:
            keys.append(key := tuple(sorted(subset)))
            if key not in self._costs:
                missing[subset[0], len(subset)][key] = subset[1:]
        for (base, _), group in missing.items():
            self._costs.update(
                zip(group, self._evaluate_subsets(base, torch.tensor(list(group.values()))), strict=True)
            )
        return [self._costs[key] for key in keys]

    def _evaluate_subsets(self, base: int, others: Tensor) -> list[float]:
        space, points, weights = self.sample
        curvature = space.constant_curvature
        if curvature is None:
            spans = (Span(space, points[[base, *row]]) for row in others.tolist())
            return [
                float(s.compute_unexplained_variance(self.sample)[0]) if s.is_independent() else math.inf
                for s in spans
            ]
        # The sine of the distance to the span is the part of sin(θ) × direction orthogonal to it.
        offsets = self.sample.compute_offsets(points[base])
        sines = sinc(curvature * squared_norm(offsets)) * offsets
        total = squared_norm(sines)[:, 0]
        scale = math.sqrt(abs(curvature))
        costs = []
        for chunk in others.split(max(1, 2**17 // self.point_count)):
            basis, upper = torch.linalg.qr(sines[chunk].mT)
            residual = total.repeat(len(chunk), 1)
            for axis in basis.unbind(-1):
                component = axis @ sines.T
                residual.addcmul_(component, component, value=-1)
            residual.clamp_(min=0)
            if curvature:
                residual.sqrt_().mul_(scale)
                (residual.clamp_(max=1).asin_() if curvature > 0 else residual.asinh_()).div_(scale).square_()
            dependent = upper.diagonal(dim1=-2, dim2=-1).abs().amin(-1) <= 1e-6 * total.max().sqrt()
            costs += (residual @ weights).masked_fill(dependent, math.inf).tolist()
        return costs

    def compute_accumulated_cost(self, flag: Flag) -> float:
        return sum(self.compute_costs(flag[: size + 1] for size in range(len(flag))))

    def compute_objective(self, flag: Flag, last_span_only: bool) -> float:
        """Return the last span's variance if `last_span_only`, else the sum over the flag."""
        return self.compute_costs([flag])[0] if last_span_only else self.compute_accumulated_cost(flag)

    def select_forward(self, size: int, flag: Flag = ()) -> Flag:
        """FBS: add the best point, one at a time."""
        while len(flag) < size:
            candidates = [(*flag, i) for i in range(self.point_count) if i not in flag]
            flag = min(zip(self.compute_costs(candidates), candidates, strict=True))[1]
        return flag

    def order_backward(self, subset: Flag) -> Flag:
        """Order a subset by repeatedly removing the point whose removal costs least."""
        if len(subset) == 1:
            return subset
        candidates = [subset[:i] + subset[i + 1 :] for i in range(len(subset))]
        _, last = min(zip(self.compute_costs(candidates), range(len(subset)), strict=True))
        return (*self.order_backward(candidates[last]), subset[last])

    def search_exhaustively(self, size: int, last_span_only: bool) -> Flag:
        if last_span_only:
            subsets = list(itertools.combinations(range(self.point_count), size))
            return self.order_backward(min(zip(self.compute_costs(subsets), subsets, strict=True))[1])
        # The best order of a subset is the best order of all but one of its points, then that one.
        best: dict[Flag, tuple[float, Flag]] = {(): (0.0, ())}
        for subset_size in range(1, size + 1):
            subsets = list(itertools.combinations(range(self.point_count), subset_size))
            previous_best = best
            best = {}
            for subset, cost in zip(subsets, self.compute_costs(subsets), strict=True):
                (total, order), last = min(
                    (previous_best[subset[:i] + subset[i + 1 :]], subset[i]) for i in range(subset_size)
                )
                best[subset] = total + cost, (*order, last)
        return min(best.values())[1]

    def search_by_exchange(self, flag: Flag, last_span_only: bool) -> Flag:
        """Replace one point at a time by the best of all, or swap two, until nothing improves."""
        while True:
            previous = flag
            for index in range(len(flag)):
                remaining = flag[:index] + flag[index + 1 :]
                others = [i for i in range(self.point_count) if i not in remaining]
                sizes = [len(remaining)] if last_span_only else range(index, len(flag))
                costs = torch.tensor(
                    [self.compute_costs((*remaining[:size], i) for i in others) for size in sizes],
                    dtype=torch.float64,
                )
                candidates = [
                    flag,
                    (*remaining[:index], others[int(costs.sum(0).argmin())], *remaining[index:]),
                ]
                if not last_span_only:
                    candidates += [
                        (*remaining[:new_index], flag[index], *remaining[new_index:])
                        for new_index in range(len(flag))
                    ]
                flag = min(candidates, key=lambda option: self.compute_objective(option, last_span_only))
            if flag == previous:
                return flag

    def find_local_optima(
        self, size: int, last_span_only: bool, restart_count: int, generator: torch.Generator
    ) -> list[Flag]:
        """Flags that no exchange improves, best first. BSA also starts from those of FBS and PBS."""
        by_centrality = sorted(range(self.point_count), key=lambda i: self._costs[i,])
        initial_flags = [self.select_forward(size)]
        if not last_span_only:
            initial_flags.append(self.find_local_optima(size, True, restart_count, generator)[0])
        for restart in range(restart_count):
            random_indices = torch.randperm(self.point_count, generator=generator)[:size].tolist()
            if not last_span_only and restart + 1 < self.point_count:
                first = by_centrality[restart + 1]
                random_indices = [first, *(i for i in random_indices if i != first)][:size]
            initial_flags.append(tuple(random_indices))
        optima = {self.search_by_exchange(start, last_span_only) for start in initial_flags}
        flags = {self.order_backward(tuple(sorted(flag))) for flag in optima} if last_span_only else optima
        return sorted(flags, key=lambda flag: (self.compute_objective(flag, last_span_only), flag))
