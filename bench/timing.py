"""Check that contenders agree, then time them in turns."""

import contextlib
import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable

import jax
import numpy as np


@dataclasses.dataclass
class Case:
    """One piece of work. Each contender is a function of no arguments that returns its answer."""

    work: str
    shape: str
    ours: Callable
    peers: dict[str, Callable]
    """By module name, a function that imports the peer and gives its contender."""
    target: float | None = None
    units: int = 1
    """The steps, iterations or queries that one call holds."""
    tolerance: float = 1e-6
    peer_units: int | None = None
    comparable: Callable | None = None
    """Our answer on the peers' input, where ours is timed on a harder one."""
    interfaces: dict[str, Callable] = dataclasses.field(default_factory=dict)
    """Other ways to call ours, or a floor under it, each with the units that one call holds."""


def accelerated():
    return jax.default_backend() != "cpu"


def in_precision(function, given):
    """A contender that runs a jitted function in the precision of its arrays, and never in TF32."""
    wide = jax.tree.leaves(given)[0].dtype == np.float64

    def call(function=function):
        with jax.enable_x64(wide), jax.default_matmul_precision("highest"):
            return function(*given)

    call.compile = lambda: call(lambda *given: function.lower(*given).compile())
    return call


def writing(function, *given):
    """A program that only fills arrays like the function's results, as fast as memory allows."""
    shapes = jax.eval_shape(function, *given)

    def fill(number):
        leaves = enumerate(jax.tree.leaves(shapes))
        return [jax.numpy.full(a.shape, number + i, a.dtype) for i, a in leaves]

    return functools.partial(jax.jit(fill), 1)


def installed(name):
    """A contender that is no package has a name in parentheses."""
    return name.startswith("(") or importlib.util.find_spec(name)


def seconds(function):
    start = time.perf_counter()
    answer = jax.block_until_ready(function())
    return time.perf_counter() - start, answer


def difference(ours, theirs):
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return np.max([np.abs(np.ravel(a) - np.ravel(b)).max() / np.abs(b).max() for a, b in pairs])


def duration(value):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if value >= size or unit == "ns":
            return f"{float(f'{value / size:.3g}'):g} {unit}"


HEADER = (
    "| work | shape | jaxkf | peers | ratio | target | first call: jaxkf, fastest peer |\n"
    "|---|---|---|---|---|---|---|"
)


def measure(case, budget, alone=contextlib.nullcontext):
    """A row of the table. Each contender's best time counts, from turns of `budget` seconds.

    All compile first. Whatever is timed, and whatever needs much memory, runs inside `alone()`.
    """
    peers = {name: load() for name, load in case.peers.items() if installed(name)}
    everyone = {"jaxkf": case.ours} | peers
    first = {name: seconds(getattr(f, "compile", f)) for name, f in everyone.items()}
    with alone():
        for name, function in everyone.items():
            if hasattr(function, "compile"):
                running, answer = seconds(function)
                first[name] = first[name][0] + running, answer
        return timed(case, peers, first, budget)


def timed(case, peers, first, budget):
    """The row, given the time and the answer of each contender's first call."""
    notes = [f"{name} is not installed" for name in case.peers if name not in peers]
    contenders, answer = {"jaxkf": case.ours}, (case.comparable or (lambda: first["jaxkf"][1]))()
    for name, contender in peers.items():
        if (gap := difference(answer, first[name][1])) <= case.tolerance:
            contenders[name] = contender
        else:
            notes.append(f"{name} **differs** by {gap:.0e}")
    best = best_times(contenders, budget)
    ours = best.pop("jaxkf") / case.units
    best = {name: found / (case.peer_units or case.units) for name, found in best.items()}
    notes = [f"{name.strip('()')} {duration(t)}" for name, t in best.items()] + notes
    own = duration(ours)
    for name, (function, members) in case.interfaces.items():
        function()
        own += f"; {name} {duration(best_times({name: function}, budget / 3)[name] / members)}"
    shown, target, firsts = "", "", f"{first['jaxkf'][0]:.1f} s"
    if best:
        fastest = min(best, key=best.get)
        ratio, firsts = best[fastest] / ours, f"{firsts}, {first[fastest][0]:.1f} s"
        shown = f"{float(f'{ratio:.3g}' if ratio < 10 else f'{ratio:.2g}'):g}×"
        if case.target:
            target = f"{case.target}×" + " **missed**" * (ratio < case.target)
    cells = case.work, case.shape, own, ", ".join(notes), shown, target, firsts
    return "| " + " | ".join(cells) + " |"


def best_times(contenders, budget):
    times = {name: [] for name in contenders}
    for turn in (1, 2, 3):
        for name, function in contenders.items():
            while len(times[name]) < turn or sum(times[name]) < turn * budget:
                times[name].append(seconds(function)[0])
    return {name: min(found) for name, found in times.items()}
