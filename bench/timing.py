"""Check that contenders agree, then time them in turns."""

import dataclasses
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


def installed(name):
    """A contender that is no package has a name in parentheses."""
    return name.startswith("(") or importlib.util.find_spec(name)


def seconds(function):
    start = time.perf_counter()
    answer = jax.block_until_ready(function())
    return time.perf_counter() - start, answer


def check(case, name, ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        gap = np.abs(np.ravel(a) - np.ravel(b)).max() / np.abs(b).max()
        if not gap <= case.tolerance:
            raise SystemExit(f"{case.work}, {case.shape}: {name} and jaxkf differ by {gap:.1e}")


def duration(value):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if value >= size or unit == "ns":
            return f"{float(f'{value / size:.3g}'):g} {unit}"


HEADER = (
    "| work | shape | jaxkf | peers | ratio | target | first call: jaxkf, fastest peer |\n"
    "|---|---|---|---|---|---|---|"
)


def measure(case, budget):
    """A row of the table. Each contender's best time counts, from turns of `budget` seconds."""
    contenders, first = {"jaxkf": case.ours}, {}
    first["jaxkf"], answer = seconds(case.ours)
    answer = case.comparable() if case.comparable else answer
    missing = [name for name in case.peers if not installed(name)]
    for name, load in case.peers.items():
        if name not in missing:
            contenders[name] = load()
            first[name], theirs = seconds(contenders[name])
            check(case, name, answer, theirs)
    times = {name: [] for name in contenders}
    for turn in (1, 2, 3):
        for name, function in contenders.items():
            while len(times[name]) < turn or sum(times[name]) < turn * budget:
                times[name].append(seconds(function)[0])
    ours = min(times.pop("jaxkf")) / case.units
    best = {name: min(found) / (case.peer_units or case.units) for name, found in times.items()}
    peers = [f"{name.strip('()')} {duration(t)}" for name, t in best.items()]
    peers += [f"{name} is not installed" for name in missing]
    ratio, target, firsts = "", "", f"{first['jaxkf']:.1f} s"
    if best:
        fastest = min(best, key=best.get)
        ratio, firsts = (
            f"{float(f'{best[fastest] / ours:.2g}'):g}×",
            f"{firsts}, {first[fastest]:.1f} s",
        )
        if case.target:
            target = f"{case.target}×" + " **missed**" * (best[fastest] < case.target * ours)
    cells = case.work, case.shape, duration(ours), ", ".join(peers), ratio, target, firsts
    return "| " + " | ".join(cells) + " |"
