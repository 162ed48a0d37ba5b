"""How a sum of components becomes one model."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array

from jaxkf.core import limits
from jaxkf.core.limits import check_count
from jaxkf.core.precision import cast, compiled, working_precision
from jaxkf.core.snapshot import Snapshot
from jaxkf.core.status import Cause, Status, failure
from jaxkf.data.labels import refuse_other_order
from jaxkf.data.timeline import Timeline, share_or_stack
from jaxkf.estimation.coordinates import as_parameters
from jaxkf.estimation.data import Data
from jaxkf.estimation.parameters import Parameter, Positive, with_fixed_as_leaves
from jaxkf.estimation.spec import Future, Part, Spec, refuse_unused
from jaxkf.kalman.model import Diagonal, Prior, StateSpaceModel
from jaxkf.models.component import Block, Component, Summable
from jaxkf.models.statistics import step_variance


def is_ready_made(component: Component) -> bool:
    """Whether a component holds none of the user's code."""
    return type(component).__module__.startswith("jaxkf.") and type(component) is not _Captured


class _Captured(Component):
    """A component of the user's own, as its two methods were when it was fitted."""

    traits: tuple[str, bool | None] = eqx.field(static=True)
    starting: Snapshot | None
    states: Snapshot

    name = property(lambda self: self.traits[0])  # pyright: ignore[reportAssignmentType]
    noise = property(lambda self: self.traits[1])  # pyright: ignore[reportAssignmentType]

    def parameters(self, z: Array) -> dict[str, Any]:
        assert self.starting is not None
        return self.starting(z)

    def block(self, p: dict[str, Array]) -> Block:
        return self.states(p)


class SeriesRows(eqx.Module):
    """For each component, the rows that differ between the series, or None."""

    each: tuple[Any, ...]


def _own(values: dict[str, Any], name: str) -> dict[str, Any]:
    """The entries of one component, without its name."""
    return {k.removeprefix(f"{name}."): a for k, a in values.items() if k.startswith(f"{name}.")}


class Sum(Summable):
    """Components whose states are stacked and whose measurements add."""

    components: tuple[Component, ...]
    replaced: dict[str, Parameter]

    def _sum(self) -> "Sum":
        return self

    def _named(self) -> dict[str, Component]:
        names = [component.name for component in self.components]
        counts = [names[: i + 1].count(name) for i, name in enumerate(names)]
        unique = (f"{name}_{k}" if k > 1 else name for name, k in zip(names, counts, strict=True))
        return dict(zip(unique, self.components, strict=True))

    def joined(self, other: "Sum") -> "Sum":
        """The sum of both. A parameter of the second follows its component to its new name."""
        whole, replaced = Sum(self.components + other.components, {}), dict(self.replaced)
        names = list(whole._named())[len(self.components) :]
        renamed = dict(zip(other._named(), names, strict=True))
        for key, parameter in other.replaced.items():
            name, dot, rest = key.partition(".")
            key = renamed.get(name, name) + dot + rest
            if key in replaced and not eqx.tree_equal(replaced[key], parameter):
                raise ValueError(f"Both terms of the sum set {key!r}. Set it on one of them.")
            replaced[key] = parameter
        return Sum(whole.components, replaced)

    def _noisy(self) -> bool:
        votes = {component.noise for component in self.components}
        return True in votes or False not in votes

    def start(self, z: Array) -> Any:
        found: dict[str, Any] = (
            {"noise.variance": Positive(step_variance(z).squeeze() / 3)} if self._noisy() else {}
        )
        for name, component in self._named().items():
            found |= {f"{name}.{key}": value for key, value in component.parameters(z).items()}
        for name, parameter in self.replaced.items():
            if name not in found:
                raise ValueError(f"params names {name!r}; the model has {', '.join(found)}.")
            found[name] = parameter
        return with_fixed_as_leaves(as_parameters(found))

    def other_starts(self, z: Array) -> list[Any]:
        changes = [
            {f"{name}.{key}": parameter for key, parameter in other.items()}
            for name, component in self._named().items()
            for other in component.other_parameters(z)
        ]
        # Whoever sets a start for these parameters gets that start.
        changes = [change for change in changes if not change.keys() & self.replaced.keys()]
        first = self.start(z) if changes else {}
        return [first | as_parameters(change) for change in changes]

    def may_be_collinear(self) -> bool:
        return sum(component.coefficients() for component in self.components) > 1

    def lagged_terms(self, lags: int) -> int:
        count = 0
        for name, component in self._named().items():
            for key, own in component.lags().items():
                given = self.replaced.get(f"{name}.{key}")
                free = True if given is None else given.movable().reshape(len(own), -1).any(-1)
                count += int((free & (own <= lags)).sum())
        return count

    def _blocks(self, params: dict[str, Array]) -> tuple[dict[str, Block], str | None]:
        """The block of each component, and what keeps two of them from being told apart.

        Only the sum of two waves of one frequency can be known. So one of them starts at zero, if
        its component allows: the family of distributions that the data can tell apart is the same.
        """
        named = self._named()
        blocks = {name: component.block(_own(params, name)) for name, component in named.items()}
        if len(widths := {np.shape(block.H)[-2] for block in blocks.values()}) > 1:
            raise ValueError(f"The components of a sum must measure as many columns; got {widths}.")
        owners, clash = {}, None
        for name in sorted(
            named, key=lambda name: named[name].yielding(blocks[name], set()) is not None
        ):
            waves = [round(frequency, 12) for frequency in named[name].frequencies()]
            taken = [wave for wave in waves if wave in owners]
            if taken and (block := named[name].yielding(blocks[name], set(taken))) is not None:
                blocks[name] = block
            elif taken:
                what = f"the harmonic of period {1 / taken[0]:.6g}" if taken[0] else "the level"
                clash = f"{owners[taken[0]]} and {name} both hold {what}"
            owners = dict.fromkeys(waves, name) | owners
        return blocks, clash

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        if not isinstance(inputs, SeriesRows | None):
            raise ValueError("inputs= is for a build function; kf.models take their data directly.")
        blocks, dtype = list(self._blocks(params)[0].values()), jnp.result_type(*params.values())
        m = np.shape(blocks[0].H)[-2]
        if not any(np.shape(block.A)[-1] for block in blocks):
            blocks.append(Block(np.zeros((1, 1)), np.zeros((1, 1)), np.zeros((m, 1)), False))
        counts = [np.shape(block.A)[-1] for block in blocks]
        ends = np.cumsum(counts)
        check_count(int(ends[-1]), "The number of states", most=limits.STATES)

        def total(field: str, axes: int) -> Any:
            """The sum of a field, each term padded out to all the states on its last axes."""
            terms = []
            for block, count, end in zip(blocks, counts, ends, strict=True):
                if (a := getattr(block, field)) is not None and (count or not axes):
                    a = jnp.asarray(a, dtype)
                    terms.append(
                        jnp.pad(
                            a, [(0, 0)] * (a.ndim - axes) + [(end - count, ends[-1] - end)] * axes
                        )
                    )
            return sum(terms[1:], terms[0]) if terms else None

        def mask(field: str) -> np.ndarray:
            pairs = zip(counts, blocks, strict=True)
            return np.concatenate([np.full(k, getattr(b, field), bool) for k, b in pairs])

        diffuse, known = mask("diffuse"), mask("known")
        zero = Diagonal(jnp.zeros(len(known), dtype)) if known.any() else None
        noise = params["noise.variance"] if self._noisy() else jnp.zeros((), dtype)
        return StateSpaceModel(
            A=total("A", 2),
            Q=total("Q", 2),
            H=total("H", 1),
            R=noise if m == 1 else Diagonal(jnp.broadcast_to(noise, m)),
            state_offset=total("state_offset", 1),
            measurement_offset=total("measurement_offset", 0),
            P0=Prior(zero, diffuse=diffuse & ~known, stationary=~diffuse & ~known),
        )

    def check(self, z: Array) -> Status:
        return failure(Cause.CONSTANT, (jnp.nanmax(z, (0, 1)) == jnp.nanmin(z, (0, 1))).any())

    def simplified(self, z: np.ndarray) -> tuple[Spec, Any]:
        first, *others = self.components
        component, reduced = (first, z) if others else first.reduced(z)
        return self if reduced is z else Sum((component,), self.replaced), reduced

    def parts(self, params: Any) -> dict[str, Part]:
        found, end, dtype = {}, 0, jnp.result_type(*params.values())
        blocks, clash = self._blocks(params)
        if clash:
            raise ValueError(
                f"The components {clash}, so the data cannot tell them apart. Drop one of them, or "
                "write a season as kf.models.fourier, which leaves such a harmonic to the other."
            )
        for name, block in blocks.items():
            H, offset = jnp.asarray(block.H, dtype), block.measurement_offset
            states = slice(end, end := end + H.shape[-1])
            found[name] = Part(states, H, jnp.asarray(0 if offset is None else offset, dtype))
        return found

    def with_params(self, params: Any) -> Spec:
        if not isinstance(params, dict) or not all(
            isinstance(a, Parameter) for a in params.values()
        ):
            raise ValueError(
                "For kf.models, params must be a dict of names and parameters, such as "
                '{"noise.variance": kf.Fixed(0.0)} or {"level.variance": kf.Positive(2.0)}.'
            )
        self.check_orders({name: getattr(a, "names", None) for name, a in params.items()})
        return dataclasses.replace(self, replaced=self.replaced | params)

    def check_orders(self, names: dict[str, Any]) -> None:
        """Refuse values whose entries have the names of regressors, in another order."""
        for name, component in self._named().items():
            for key, given in _own(names, name).items():
                refuse_other_order(component.entry_names(), given, f"{name}.{key}")

    def captured(self, data: Data) -> Spec:
        if all(is_ready_made(c) or type(c) is _Captured for c in self.components):
            return self
        with working_precision(self, data) as dtype:
            z = jax.ShapeDtypeStruct(
                data.z[:1].shape if data.mode == "each" else data.z.shape, dtype
            )
            starts = {
                name: Snapshot.of(component.parameters, (z,), dtype)
                for name, component in self._named().items()
                if not is_ready_made(component)
            }

            def starting_values(z: Array) -> dict[str, Any]:
                found = {f"{n}.{k}": a for n, start in starts.items() for k, a in start(z).items()}
                return paramax.unwrap(cast(as_parameters(found | self.replaced), dtype))

            return self._captured(starts, eqx.filter_eval_shape(starting_values, z), dtype)

    def model_at(self, values: dict[str, Any]) -> StateSpaceModel:
        """What `model` gives, for values that are arrays."""
        with working_precision(self, values) as dtype:
            shapes = {k: jax.ShapeDtypeStruct(a.shape, dtype) for k, a in values.items()}
            captured = self._captured({}, shapes, dtype)
        return _model(captured, values)

    def _captured(self, starts: dict[str, Snapshot], values: dict[str, Any], dtype: Any) -> "Sum":
        def captured(name: str, component: Component) -> Component:
            if is_ready_made(component):
                return component
            states = Snapshot.of(component.block, (_own(values, name),), dtype)
            return _Captured((component.name, component.noise), starts.get(name), states)

        return Sum(tuple(captured(*pair) for pair in self._named().items()), self.replaced)

    def reading(self, given: dict[str, Any], fitted: Timeline, other: Timeline) -> Spec:
        components = tuple(component.taking(given, fitted, other) for component in self.components)
        refuse_unused(given)
        return Sum(components, self.replaced)

    def aligned(self, timeline: Timeline, future: Future | None = None) -> tuple[Spec, Any]:
        components, apart = [], []
        for component in self.components:
            rows = component.rows(timeline, future)
            rows, stacked = (None, False) if rows is None else share_or_stack(rows)
            components.append(component.with_rows(None if stacked else rows))
            apart.append(rows if stacked else None)
        refuse_unused({} if future is None else future.given)
        inputs = SeriesRows(tuple(apart)) if any(rows is not None for rows in apart) else None
        return Sum(tuple(components), self.replaced), inputs

    def bound(self, inputs: Any) -> Spec:
        if not isinstance(inputs, SeriesRows):
            return self
        pairs = zip(self.components, inputs.each, strict=True)
        return Sum(tuple(c if a is None else c.with_rows(a) for c, a in pairs), self.replaced)


@compiled
def _model(spec: "Sum", params: dict[str, Array]) -> StateSpaceModel:
    return spec.build(params, None)
