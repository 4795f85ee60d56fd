"""The sizes and layouts that suit each kind of processor, and the choice between them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

# The entries in the largest array of a chunk of rows: enough to occupy a CPU's cores, few enough
# for its cache. Chunks are the same everywhere, so that sums are as accurate; a GPU takes many.
CHUNK_ENTRIES = 2**19
# The same for work that stays on one core.
CORE_ENTRIES = 2**17


class Tuning(NamedTuple):
    """A CPU wants work that fits its cache. A GPU pays for each launch, so it wants few and wide
    operations, whose arrays still take only some tens of megabytes.

    Attributes:
        group_entries: chunks are taken at once until their arrays have so many entries together.
        window_steps: windows of sequences are joined until they have so many steps.
        written_out_entries: up to this size, a sum over a short last axis is written term by
            term, which vectorises on a CPU. A GPU's own reduction reads memory in order.
        successors: how many an MDP backup in doubled precision takes at once.
        alphas, beliefs: how many of each a POMDP backup compares at once.
        unroll: the steps of a rollout in one turn of its loop.
        episode_steps: the steps, of all episodes together, between checks on whether all are over.
        parallel_steps, parallel_width, parallel_entries: a series is parallel in time if it has
            at least so many steps, its state at most so many entries, and the matrices of all
            its steps, in a whole batch, at most so many.
        lane_entries, least_lanes: the entries of the matrices that all lanes hold at one step,
            and the fewest lanes.
    """

    group_entries: int
    window_steps: int
    written_out_entries: float
    successors: int
    alphas: int
    beliefs: int
    unroll: int
    episode_steps: int
    parallel_steps: float
    parallel_width: int
    parallel_entries: int
    lane_entries: int
    least_lanes: int

    def at_once(self, number: int, entries: int) -> int:
        """How many of `number` chunks of that size to take at once, in groups that are even."""
        groups = -(-number // max(self.group_entries // entries, 1))
        return -(-number // groups)


CPU = Tuning(
    group_entries=0,
    window_steps=0,
    written_out_entries=math.inf,
    successors=CORE_ENTRIES,
    alphas=64,
    beliefs=256,
    unroll=1,
    episode_steps=2**15,
    parallel_steps=math.inf,
    parallel_width=0,
    parallel_entries=0,
    lane_entries=2**9,
    least_lanes=8,
)
GPU = Tuning(
    group_entries=2**24,
    window_steps=2**18,
    written_out_entries=2**16,
    successors=2**22,
    alphas=1024,
    beliefs=2048,
    unroll=4,
    episode_steps=2**22,
    parallel_steps=64,
    parallel_width=32,
    parallel_entries=2**28,
    lane_entries=2**19,
    least_lanes=64,
)

# This schedule hands fewer small kernels to other threads. Level 2 halves an agent's compiling.
_CPU_OPTIONS = {
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def cpu_options(module: str) -> dict[str, Any] | None:
    """The compiler's options for a kernel of `module`."""
    # XLA refuses an option that it has dropped. Wide vectors slow a sparse backup's gathers.
    if jax.__version_info__ >= (0, 13) or module.startswith(("probjax.mdp", "probjax.pomdp")):
        return None
    return _CPU_OPTIONS


# JAX keys its caches on this, so a function traced under one tuning is not reused under another.
_assumed = jax.make_user_context()


def assuming(tuning: Tuning | None) -> Any:
    """A context in which only `tuning` is traced, on any platform. None leaves the choice open."""
    return _assumed(_assumed.value if tuning is None else tuning)


def certain_tuning() -> Tuning | None:
    """The tuning of a program that runs at once, if there is no doubt about its platform."""
    return _assumed.value or (CPU if jax.default_backend() == "cpu" else None)


def possible_tunings() -> tuple[Tuning, ...]:
    return (CPU, GPU) if _assumed.value is None else (_assumed.value,)


def tuned[T](choose: Callable[[Tuning], Any], run: Callable[[Any], T]) -> T:
    """`run(choose(tuning))` for the platform that the program is compiled for.

    The results must have the same shapes. Both are traced only if the choices differ.
    """
    first, *others = map(choose, possible_tunings())
    if all(other == first for other in others):
        return run(first)

    def branch(tuning: Tuning) -> Callable[[], T]:
        def run_tuned() -> T:
            with assuming(tuning):
                return run(choose(tuning))

        return run_tuned

    return lax.platform_dependent(cpu=branch(CPU), default=branch(GPU))


def tuned_lazily[T](run: Callable[..., T], like: T, *arguments: Any) -> T:
    """`run(tuning, *arguments)`, traced only once the platform is known, and only for that one.

    It must give results shaped `like` these, close over nothing traced, and not be vmapped.
    In return, a long path costs nothing on the platforms that do not take it.
    """
    if _assumed.value is not None:
        return run(_assumed.value, *arguments)
    (leaves, inputs), (types, outputs) = jax.tree.flatten(arguments), jax.tree.flatten(like)

    def flat(tuning: Tuning, *leaves: Any) -> list[Any]:
        with assuming(tuning), jax.default_matmul_precision("highest"):
            return jax.tree.leaves(run(tuning, *inputs.unflatten(leaves)))

    types = tuple(jax.typeof(x) for x in types)
    return outputs.unflatten(_lazy.bind(*leaves, run=flat, types=types))


def _lower_lazy(tuning: Tuning, context: Any, *leaves: Any, run: Any, types: Any) -> Any:
    return mlir.lower_fun(functools.partial(run, tuning), multiple_results=True)(context, *leaves)


def _run_now(*leaves: Any, run: Any, types: Any) -> Any:
    return tuned(lambda tuning: tuning, lambda tuning: run(tuning, *leaves))


def _lazy_jvp(primals: Any, tangents: Any, **options: Any) -> Any:
    """jax 0.11 comes here when it forgets a derivative rule inside a loop."""
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_run_now, **options), tuple(primals), tangents)


_lazy = Primitive("tuned_lazily")
_lazy.multiple_results = True
_lazy.def_abstract_eval(lambda *_, run, types: types)
_lazy.def_impl(_run_now)
ad.primitive_jvps[_lazy] = _lazy_jvp
mlir.register_lowering(_lazy, functools.partial(_lower_lazy, GPU))
mlir.register_lowering(_lazy, functools.partial(_lower_lazy, CPU), platform="cpu")
