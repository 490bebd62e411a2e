"""SGD on a wide problem, which can be whitened only roughly.

The steps are SVRG's, as in any fit. But along the flat directions that rough whitening leaves, an
epoch moves much too little. So each epoch ends with an exact line search along its move, after
that move has been made conjugate to the last few. This is the method of flexible conjugate
gradients, with an epoch of SGD as its preconditioner. It never reads the reference solution.
"""

from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import probes
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.solvers.wide.conjugate_gradients import row_dots, safe_ratio
from lit_linreg.engine.solvers.wide.problem import WideProblem
from lit_linreg.engine.solvers.wide.whitener import deflate
from lit_linreg.training.sgd.descent import Descent, DescentState
from lit_linreg.training.sgd.svrg import Gradient, half_smooth_gradient

# A move is made conjugate to this many earlier ones, as far as they fit in `MAX_MOVE_ENTRIES`.
KEPT_MOVES = 5
MAX_MOVE_ENTRIES = 2**25
LANCZOS_PASSES = 12
# Lanczos' method approaches the greatest curvature from below, so its result is raised by this.
CURVATURE_MARGIN = 1.05
# If the best step is less than this share of an epoch's move, that epoch's rate was too high.
LEAST_USEFUL_SHARE = 1e-3


class WideDescent(Descent):
    """Controls SGD on wide ridge. Its `excess` is a proven bound, and not an estimate.

    `loss_state` has the last `moves` (m, k, p) of the layer's weight, and their `images` under the
    Hessian. Each pair is scaled so that its dot product is 1.
    """

    problem: WideProblem

    @property
    def has_fast_path(self) -> bool:
        return self.reduces_variance

    def state_dict(self) -> DescentState:
        """Return what a resumed run needs. A finished run leaves out its moves, which are large."""
        progress = {} if self.should_stop else self.loss_state
        return DescentState(
            halvings=self.halvings, progress={name: each.cpu() for name, each in progress.items()}
        )

    @cached_property
    def curvature_range(self) -> tuple[float, float]:
        """A lower bound on the least curvature, and Lanczos' estimate of the greatest."""
        gain = self._scaling.gain[0].to(self._device)
        least = (self.problem.term_curvature * gain.square())[gain > 0]
        greatest = CURVATURE_MARGIN * self._greatest_curvature()
        # The bias has curvature 1. It is coupled to the weights unless the terms are centred.
        off_centre = (self.problem.centre - self._coordinates.centre) * self._coordinates.gain[0]
        coupling = float(off_centre.square().sum())
        greatest = greatest + coupling + 1 if coupling else max(greatest, 1)
        return float(least.min()) if len(least) else 1.0, greatest

    def _greatest_curvature(self) -> float:
        """Return the Hessian's largest eigenvalue in the layer's weights, by Lanczos' method."""
        vector = probes(1, self.data.train.terms).to(self._device)
        vector /= vector.norm()
        earlier = torch.zeros_like(vector)
        diagonal = []
        beside = [0.0]
        for _ in range(LANCZOS_PASSES):
            image = self._hessian_times(vector)
            diagonal.append(float(row_dots(vector, image)))
            image -= diagonal[-1] * vector + beside[-1] * earlier
            beside.append(float(image.norm()))
            earlier = vector
            vector = image / max(beside[-1], 1e-300)
        matrix = torch.tensor(diagonal, dtype=torch.float64).diag()
        matrix += torch.tensor(beside[1:-1], dtype=torch.float64).diag(-1)
        return float(torch.linalg.eigvalsh(matrix)[-1])

    @property
    def _searches(self) -> bool:
        """Whether epochs end with the line search, which is so for the default way of training."""
        return self._undoes_harm and self.options.scaling == "whiten"

    @torch.no_grad()
    def _adjust_weights(self) -> None:
        """Replace the epoch's move by the best step along it, once that is conjugate."""
        if not self._searches or self.snapshot is None:
            return
        weight = self._layer.weight
        end = weight.clone()
        self.snapshot.restore()
        move = end - weight
        image = self._hessian_times(move)
        if not image.isfinite().all():  # The epoch has overflowed.
            self.halvings += 1
            return
        none = move.new_empty(0, *move.shape)
        moves = self.loss_state.get("moves", none).to(move.device)
        images = self.loss_state.get("images", none).to(move.device)
        for earlier_move, earlier_image in zip(moves, images, strict=True):
            overlap = row_dots(move, earlier_image)
            move.addcmul_(earlier_move, overlap, value=-1)
            image.addcmul_(earlier_image, overlap, value=-1)

        half_gradient = half_smooth_gradient(self.problem, self.gradient).to(move.device)
        slope = row_dots(self._scaling.layer_gradient(half_gradient), move)
        curvature = row_dots(move, image)
        length = safe_ratio(-slope, curvature)
        weight.addcmul_(move, length)
        if self._layer.bias is not None:  # The terms are centred, so this is the bias's best value.
            self._layer.bias.sub_(self.gradient.value_at_centre.to(move.device) / 2)
        if length.abs().max() < LEAST_USEFUL_SHARE and not self.converged:
            self.halvings += 1

        scale = safe_ratio(torch.ones_like(curvature), curvature).sqrt()
        kept = max(1, min(KEPT_MOVES, MAX_MOVE_ENTRIES // move.numel()))
        self.loss_state["moves"] = torch.cat([moves, (move * scale)[None]])[-kept:].clone()
        self.loss_state["images"] = torch.cat([images, (image * scale)[None]])[-kept:].clone()

    def _hessian_times(self, vectors: Tensor) -> Tensor:
        """Multiply vectors in the layer's coordinates by half the Hessian there, in one pass."""
        gain = self._scaling.gain[0].to(vectors.device)
        basis = self._scaling.basis
        basis = None if basis is None else basis.to(vectors.device)
        return deflate(self.problem.hessian_times(deflate(vectors, basis) * gain) * gain, basis)

    @property
    def _device(self) -> torch.device:
        return self.data.train.ranks.device

    def _measure(self, fit: Fit, adapt_scale: bool) -> Gradient:
        by_term, mean, squared = (each.cpu() for each in self.problem.error_sums(fit))
        return Gradient(
            fit=fit,
            weight=2 * by_term,
            value_at_centre=2 * mean * self.problem.bias,
            loss=squared,
            objective=squared + fit.weight.square() @ self.problem.term_curvature.cpu(),
        )

    def _did_harm(self, gradient: Gradient) -> bool:
        rounding = 1e-12 * self.baseline
        return not (gradient.objective <= self.gradient.objective + rounding).all()

    def _prepare_epoch(self, gradient: Gradient) -> Tensor:
        from_weights = self.problem.certified_excess(half_smooth_gradient(self.problem, gradient))
        return from_weights + (gradient.value_at_centre / 2).square()
