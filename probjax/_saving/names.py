"""All that a file can name. The names are part of the format: code may move, but they stay."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from probjax import bayes, decision, envs, gmm, hmm, lds, lqg, mdp, particle, pomdp, rl
from probjax._core.parted import Parted
from probjax._numerics.alias import AliasTable
from probjax._numerics.em import Fit
from probjax._numerics.maximize import Maximum
from probjax._saving.format import Unreadable
from probjax.envs._deep_sea import Noisy
from probjax.envs._gymnax import Gymnax
from probjax.envs._lds import Linear
from probjax.envs._pomdp import Believed, Hidden, Tracked
from probjax.problems._range_bearing import _range_and_bearing
from probjax.rl._blueprints import _call
from probjax.rl._choosing import Choices
from probjax.rl._dqn import Replay
from probjax.rl._learner import Learner
from probjax.rl._scales import Moments as RlMoments
from probjax.rl._table_loop import TableState
from probjax.rl._traces import Traces
from probjax.rl._walking import Walker

CLASSES: dict[str, type] = {
    "Fit": Fit,
    "Maximum": Maximum,
    "AliasTable": AliasTable,
    "Parted": Parted,
    "gmm.GMM": gmm.GMM,
    "gmm.Statistics": gmm.Statistics,
    "hmm.HMM": hmm.HMM,
    "hmm.Beliefs": hmm.Beliefs,
    "hmm.Statistics": hmm.Statistics,
    "hmm.Gaussian": hmm.Gaussian,
    "hmm.Mixture": hmm.Mixture,
    "hmm.Categorical": hmm.Categorical,
    "hmm.Poisson": hmm.Poisson,
    "lds.LDS": lds.LDS,
    "lds.Belief": lds.Belief,
    "lds.Filtered": lds.Filtered,
    "lds.Smoothed": lds.Smoothed,
    "lds.Forecast": lds.Forecast,
    "lds.Regression": lds.Regression,
    "lds.Statistics": lds.Statistics,
    "lds.SteadyState": lds.SteadyState,
    "mdp.MDP": mdp.MDP,
    "mdp.Sparse": mdp.Sparse,
    "mdp.Solution": mdp.Solution,
    "mdp.FiniteValues": mdp.FiniteValues,
    "mdp.FiniteSolution": mdp.FiniteSolution,
    "mdp.AverageValues": mdp.AverageValues,
    "mdp.AverageSolution": mdp.AverageSolution,
    "decision.World": decision.World,
    "decision.Statistics": decision.Statistics,
    "decision.Estimate": decision.Estimate,
    "pomdp.POMDP": pomdp.POMDP,
    "pomdp.Solution": pomdp.Solution,
    "pomdp.FiniteSolution": pomdp.FiniteSolution,
    "pomdp.Header": pomdp.Header,
    "lqg.Solution": lqg.Solution,
    "lqg.Trajectory": lqg.Trajectory,
    "particle.World": particle.World,
    "particle.Filtered": particle.Filtered,
    "particle.Smoothed": particle.Smoothed,
    "particle.Posterior": particle.Posterior,
    "particle.Utilities": particle.Utilities,
    "envs.State": envs.State,
    "envs.CartPole": envs.CartPole,
    "envs.Pendulum": envs.Pendulum,
    "envs.Tabular": envs.Tabular,
    "envs.Noisy": Noisy,
    "envs.Linear": Linear,
    "envs.Hidden": Hidden,
    "envs.Believed": Believed,
    "envs.Tracked": Tracked,
    "envs.Gymnax": Gymnax,
    "rl.ActionValues": rl.ActionValues,
    "rl.StateValues": rl.StateValues,
    "rl.LearnedActionValues": rl.LearnedActionValues,
    "rl.Replay": Replay,
    "rl.LearnedPolicy": rl.LearnedPolicy,
    "rl.DiscretePolicy": rl.DiscretePolicy,
    "rl.ContinuousPolicy": rl.ContinuousPolicy,
    "rl.Network": rl.Network,
    "rl.ValueFunction": rl.ValueFunction,
    "rl.MLP": rl.MLP,
    "rl.Moments": RlMoments,
    "rl.Trajectory": rl.Trajectory,
    "rl.Walker": Walker,
    "rl.TableState": TableState,
    "rl.Traces": Traces,
    "rl.Choices": Choices,
    "rl.Learner": Learner,
    "rl.Gradient": rl.Gradient,
    "bayes.Belief": bayes.Belief,
    "bayes.Dirichlet": bayes.Dirichlet,
    "bayes.SparseDirichlet": bayes.SparseDirichlet,
    "bayes.NormalGamma": bayes.NormalGamma,
    "bayes.Moments": bayes.Moments,
    "bayes.Run": bayes.Run,
}

# These are named without their classes, because optax is slow to import.
OPTAX_STATES = {
    "optax.AddNoiseState",
    "optax.ApplyEvery",
    "optax.ApplyIfFiniteState",
    "optax.ConditionallyMaskState",
    "optax.ConditionallyTransformState",
    "optax.EmaState",
    "optax.EmptyState",
    "optax.FactoredState",
    "optax.InjectHyperparamsState",
    "optax.InjectStatefulHyperparamsState",
    "optax.MaskedNode",
    "optax.MaskedState",
    "optax.MultiStepsState",
    "optax.PartitionState",
    "optax.ScaleByAdaDeltaState",
    "optax.ScaleByAdamState",
    "optax.ScaleByAdanState",
    "optax.ScaleByAmsgradState",
    "optax.ScaleByBeliefState",
    "optax.ScaleByLionState",
    "optax.ScaleByNovogradState",
    "optax.ScaleByRStdDevState",
    "optax.ScaleByRmsState",
    "optax.ScaleByRpropState",
    "optax.ScaleByRssState",
    "optax.ScaleBySM3State",
    "optax.ScaleByScheduleState",
    "optax.TraceState",
    "optax.ZeroNansState",
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "problems.range_and_bearing": _range_and_bearing,
    "rl.call_module": _call,
    "sin": jnp.sin,
    "tanh": jnp.tanh,
    "celu": jax.nn.celu,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_silu": jax.nn.hard_silu,
    "hard_tanh": jax.nn.hard_tanh,
    "identity": jax.nn.identity,
    "leaky_relu": jax.nn.leaky_relu,
    "log_sigmoid": jax.nn.log_sigmoid,
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "soft_sign": jax.nn.soft_sign,
    "softplus": jax.nn.softplus,
    "squareplus": jax.nn.squareplus,
}

_CLASS_NAMES = {cls: name for name, cls in CLASSES.items()}


def of_class(cls: type) -> str | None:
    name = f"optax.{cls.__name__}"
    if name in OPTAX_STATES and cls.__module__.startswith("optax.") and _optax_state(name) is cls:
        return name
    return _CLASS_NAMES.get(cls)


def of_function(value: Any) -> str | None:
    return next((name for name, function in FUNCTIONS.items() if function is value), None)


def class_named(name: str) -> type:
    if name in CLASSES:
        return CLASSES[name]
    if name not in OPTAX_STATES:
        raise _unknown("class", name)
    if (cls := _optax_state(name)) is None:
        raise Unreadable(f"it holds an {name}, which the installed optax does not have")
    return cls


def function_named(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise _unknown("function", name)
    return FUNCTIONS[name]


def _optax_state(name: str) -> type | None:
    import optax

    return getattr(optax, name.removeprefix("optax."), None)


def _unknown(kind: str, name: str) -> Unreadable:
    return Unreadable(f"it names an unknown {kind}, {name!r:.80}")
