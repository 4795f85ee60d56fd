"""Gaussian emissions, and mixtures of them. `gmm` does the work."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.batching import select
from probjax._numerics.chain import Evidence
from probjax._numerics.drawing import draw_from_rows
from probjax._numerics.extrapolation import LEAST_KEPT, keeps_spread
from probjax._numerics.linalg import columns
from probjax._numerics.mixing import mix
from probjax._numerics.scan import map_chunks, sum_chunks
from probjax.gmm import GMM, Statistics
from probjax.gmm._expectation import moments
from probjax.gmm._inference import draw_points
from probjax.gmm._maximization import Constraints, covariance_type, maximize, with_covariance
from probjax.gmm._model import checked_components, num_parameters, scales
from probjax.gmm._scores import Scorer, is_complete, whiteners_of, with_scorer
from probjax.hmm._emission import Emission, Options, has_data, kept_positive


class _Components(NamedTuple):
    """The Gaussians of all states as one mixture, and their shares [K, M] within each state."""

    model: GMM
    whiteners: Array | None
    shares: Array | None

    def relative_logs(self, rows: Array) -> Float[Array, "K N"]:
        return self.evidence(rows).relative_logs()

    def evidence(self, rows: Array) -> Evidence:
        def run(score: Scorer, size: int) -> Array:
            return map_chunks(
                lambda x: self._mixed(score(columns(x)).log_densities)[1].T, rows, size
            ).T

        return Evidence(with_scorer(self.model, 1.0, is_complete(rows), run, self.whiteners))

    def tally(self, rows: Array, weights: Float[Array, "K N"]) -> Statistics:
        def add_up(score: Scorer, chunk: tuple[Array, Array], is_new: Array) -> Statistics:
            x = columns(chunk[0])
            scores = score(x)
            if scores.gap_covs is not None:
                # A step with nothing to learn from would only slow EM down.
                is_new &= ~jnp.isnan(x).all(0)
            shares = self._mixed(scores.log_densities)[0] * (chunk[1].T * is_new)[:, None]
            counts, sums, squares = moments(self.model, scores, shares.reshape(-1, x.shape[1]))
            return Statistics(counts, sums, squares, jnp.zeros((), rows.dtype))

        def run(score: Scorer, size: int) -> Statistics:
            return sum_chunks(functools.partial(add_up, score), (rows, weights.T), size)

        return with_scorer(self.model, 1.0, is_complete(rows), run, self.whiteners)

    def _mixed(self, log_densities: Array) -> tuple[Array | int, Array]:
        if self.shares is None:
            return 1, log_densities
        return jax.vmap(mix)(self.shares, log_densities.reshape(*self.shares.shape, -1))


class _Normal(Emission):
    """What the two emissions below share."""

    takes_symbols = False

    def components(self) -> GMM:
        raise NotImplementedError

    def log_prob(self, observation: Array) -> Float[Array, " K"]:
        source = self.checked("emission", len(jax.tree.leaves(self)[0])).source()
        return source.evidence(jnp.asarray(observation, float).reshape(1, -1)).as_logs()[:, 0]

    def step_rank(self, observations: Array) -> int:
        return 1

    def as_rows(self, name: str, steps: Array, given: Array, num_states: int) -> Array:
        means = self.components().means
        return checks.as_rows(name, steps.astype(means.dtype), "T, D", means.shape[1], given)

    def tally_shapes(self, num_states: int) -> list[tuple[int, ...]]:
        weights, means, covs = (x.shape for x in jax.tree.leaves(self.components()))
        return [weights, means, covs if len(covs) == 3 else means, ()]

    def repaired(self, latest: Any) -> tuple[Self, Array]:
        covs, before = self.components().covs, latest.components().covs
        if covs.ndim == 3:
            return self, keeps_spread(covs, before)
        return self, (covs >= LEAST_KEPT * before).all()


class Gaussian(_Normal):
    """A Gaussian for each state. `means` and `covs` have the shapes that they have in a `GMM`.

    >>> round(Gaussian([0, 3], [1, 1]).log_prob(0)[1].item(), 2)
    -5.42
    """

    means: Float[Array, "K D"]
    covs: Float[Array, "K D D"] | Float[Array, "K D"] | Float[Array, " K"]

    def components(self) -> GMM:
        return GMM(jnp.full_like(self.means[:, 0], 1 / len(self.means)), self.means, self.covs)

    def sample(self, key: PRNGKeyArray, states: Int[Array, " T"]) -> Float[Array, "T D"]:
        return draw_points(key, self.components(), states)

    def num_parameters(self) -> Array:
        return num_parameters(self.components()) - (len(self.means) - 1)

    def checked(self, name: str, num_states: int) -> Self:
        return type(self)(*checked_components(name, self.means, self.covs, (num_states,)))

    def source(self) -> _Components:
        return _Components(self.components(), whiteners_of(self.components()), None)

    def constrained(self, options: Options) -> Self:
        return self.replace(covs=_constrained(self.components(), options).covs)

    def improved(self, tally: Any, given: Any, options: Options) -> Self:
        model = _maximize(self.components(), tally, given.components(), options)
        return type(self)(model.means, model.covs)

    def separate_fields(self) -> tuple[str, ...]:
        return "means", "covs"

    def scales(self) -> Self:
        sizes = scales(self.components())
        return type(self)(sizes.means, sizes.covs)


class Mixture(_Normal):
    """A Gaussian mixture for each state: a list of K `GMM`s, or one whose fields have a leading K.

    >>> Mixture([GMM([0.5, 0.5], [0, 1], [1, 1]), GMM([0.1, 0.9], [5, 7], [1, 2])]).gmms.means.shape
    (2, 2)
    """

    gmms: GMM

    def __post_init__(self) -> None:
        if isinstance(self.gmms, list | tuple):
            shapes = {str(jax.tree.map(jnp.shape, gmm)) for gmm in self.gmms}
            if len(shapes) != 1:
                raise ValueError(f"gmms must all have one shape, but they are {sorted(shapes)}")
            object.__setattr__(self, "gmms", jax.tree.map(lambda *x: jnp.stack(x), *self.gmms))

    def components(self) -> GMM:
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), self.gmms)

    def sample(self, key: PRNGKeyArray, states: Int[Array, " T"]) -> Float[Array, "T D"]:
        label_key, point_key = jax.random.split(key)
        labels = draw_from_rows(label_key, self.gmms.weights, states)
        return draw_points(
            point_key, self.components(), states * self.gmms.weights.shape[1] + labels
        )

    def num_parameters(self) -> Array:
        return jax.vmap(num_parameters)(self.gmms).sum()

    def checked(self, name: str, num_states: int) -> Self:
        name = f"{name}.gmms"
        if not isinstance(self.gmms, GMM):
            raise TypeError(
                f"{name} must be a GMM or a list of them, not {type(self.gmms).__name__}"
            )
        weights = jnp.asarray(self.gmms.weights)
        if weights.ndim != 2 or len(weights) != num_states or weights.size == 0:
            raise checks.shape_error(f"{name}.weights", weights, f"[K, M] = ({num_states}, M)")
        weights = checks.normalized(f"{name}.weights", weights)
        rest = checked_components(name, self.gmms.means, self.gmms.covs, weights.shape)
        return type(self)(GMM(weights, *rest))

    def source(self) -> _Components:
        return _Components(self.components(), whiteners_of(self.components()), self.gmms.weights)

    def constrained(self, options: Options) -> Self:
        return type(self)(jax.vmap(lambda gmm: _constrained(gmm, options))(self.gmms))

    def improved(self, tally: Any, given: Any, options: Options) -> Self:
        shape = self.gmms.weights.shape
        sums = [x.reshape(*shape, *x.shape[1:]) for x in (tally.counts, tally.sums, tally.squares)]

        def improve(model: GMM, given: GMM, alive: Array, counts: Array, *rest: Array) -> GMM:
            stats = Statistics(jnp.where(alive, counts, 1), *rest, tally.log_likelihood)  # pyright: ignore
            return select(alive, _maximize(model, stats, given, options), given)

        return type(self)(jax.vmap(improve)(self.gmms, given.gmms, has_data(sums[0].sum(1)), *sums))

    def separate_fields(self) -> tuple[str, ...]:
        return "weights", "means", "covs"

    def repaired(self, latest: Any) -> tuple[Self, Array]:
        weights = kept_positive(self.gmms.weights, latest.gmms.weights)
        return type(self)(self.gmms.replace(weights=weights)), super().repaired(latest)[1]

    def scales(self) -> Self:
        return type(self)(jax.vmap(scales)(self.gmms))


def _constrained(model: GMM, options: Options) -> GMM:
    if options.covariance is None or "covs" not in options.learn:
        return model
    return with_covariance(model, options.covariance)


def _maximize(model: GMM, stats: Statistics, given: GMM, options: Options) -> GMM:
    if (
        options.covariance in ("full", "tied")
        and "covs" in options.learn
        and stats.squares.ndim < 3
    ):
        raise ValueError(f"covariance={options.covariance!r} needs covs that are full matrices")
    constraints = Constraints(options.covariance or covariance_type(model), options.learn)
    return maximize(model, stats, options.ridge, constraints, given)
