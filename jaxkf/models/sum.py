"""A sum of components as a `Spec`: their states are stacked, and their measurements add."""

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
from jaxkf.core.sharding import placed_like
from jaxkf.core.snapshot import Snapshot
from jaxkf.core.status import Cause, Status, failure
from jaxkf.data.arrays import as_array
from jaxkf.data.labels import entry_names, refuse_other_order
from jaxkf.data.timeline import Timeline, share_or_stack
from jaxkf.estimation.coordinates import as_parameters, is_parameter
from jaxkf.estimation.data import FitData
from jaxkf.estimation.nesting import Nesting
from jaxkf.estimation.parameters import Parameter, Positive, StationaryAR, with_fixed_as_leaves
from jaxkf.estimation.spec import Future, Part, Spec, refuse_unused
from jaxkf.kalman.arma import Chandrasekhar
from jaxkf.kalman.matrices import block_diagonal, plain_arrays
from jaxkf.kalman.model import Diagonal, Prior, StateSpaceModel
from jaxkf.models.component import Block, Summable, Term
from jaxkf.models.statistics import step_variance


def is_ready_made(component: Any) -> bool:
    """Whether a component holds none of the user's code."""
    ours = isinstance(component, Term) and type(component).__module__.startswith("jaxkf.")
    return ours and not isinstance(component, _Frozen)


class _Frozen(Term):
    """A user's component, with snapshots of its two methods as they were when it was fitted."""

    name: str = eqx.field(static=True)  # pyright: ignore[reportIncompatibleVariableOverride]
    noise: bool | None = eqx.field(static=True)  # pyright: ignore[reportIncompatibleVariableOverride]
    frozen_parameters: Any
    frozen_block: Snapshot

    def parameters(self, z: Array) -> dict[str, Any]:
        return self.frozen_parameters(z)

    def block(self, p: dict[str, Array]) -> Block:
        return self.frozen_block(p)


class SeriesRows(eqx.Module):
    """The inputs of a sum whose regressors or times differ between the series."""

    by_component: tuple[Any, ...]
    """For each component, its rows for each series, or None if the series share them."""


def _prefixed(values: dict[str, Any], name: str) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in values.items()}


def _own(values: dict[str, Any], name: str) -> dict[str, Any]:
    """The inverse of `_prefixed`: one component's entries, without its name."""
    return {k.removeprefix(f"{name}."): a for k, a in values.items() if k.startswith(f"{name}.")}


class Sum(Summable, Spec):
    """Components whose states are stacked and whose measurements add."""

    components: tuple[Any, ...]
    """`Term`s, and until `freeze` also the user's own `Component`s."""
    overrides: dict[str, Parameter]
    """The parameters that the user has chosen in place of the components' own, by full name."""

    def _sum(self) -> "Sum":
        return self

    def _named(self) -> dict[str, Term]:
        """The components by name. The second "fourier" is called "fourier_2", and so on."""
        names = [component.name for component in self.components]
        counts = [names[: i + 1].count(name) for i, name in enumerate(names)]
        unique = (f"{name}_{k}" if k > 1 else name for name, k in zip(names, counts, strict=True))
        return dict(zip(unique, self.components, strict=True))

    def _noisy(self) -> bool:
        votes = {component.noise for component in self.components}
        return True in votes or False not in votes

    def join(self, other: "Sum") -> "Sum":
        """The sum of both. An override in the second follows its component to its new name."""
        components, overrides = self.components + other.components, dict(self.overrides)
        names = list(Sum(components, {})._named())[len(self.components) :]
        renamed = dict(zip(other._named(), names, strict=True))
        for key, parameter in other.overrides.items():
            name, dot, rest = key.partition(".")
            key = renamed.get(name, name) + dot + rest
            if key in overrides and not eqx.tree_equal(overrides[key], parameter):
                raise ValueError(f"Both terms of the sum set {key!r}. Set it on one of them.")
            overrides[key] = parameter
        return Sum(components, overrides)

    def override(self, params: Any) -> "Sum":
        """The work of `with_params`."""
        if not isinstance(params, dict) or not all(map(is_parameter, params.values())):
            raise ValueError(
                "For kf.models, params must be a dict of names and parameters, such as "
                '{"noise.variance": kf.Fixed(0.0)} or {"level.variance": kf.Positive(2.0)}.'
            )
        self._check_order({name: getattr(a, "names", None) for name, a in params.items()})
        return Sum(self.components, self.overrides | params)

    def model_at(self, params: dict[str, Any]) -> StateSpaceModel:
        """The work of `model`."""
        self._check_order({name: entry_names(a) for name, a in params.items()})
        values = {name: as_array(a, name) for name, a in params.items()}
        with working_precision(self, values) as dtype:
            shapes = {k: jax.ShapeDtypeStruct(a.shape, dtype) for k, a in values.items()}
            frozen = self._freeze_blocks({}, shapes, dtype)
        return _model(frozen, values)

    def _check_order(self, names: dict[str, Any]) -> None:
        """Raise if a parameter's entries are named like the regressors, but in another order."""
        for name, component in self._named().items():
            for key, given in _own(names, name).items() if is_ready_made(component) else ():
                refuse_other_order(component.regressor_names(), given, f"{name}.{key}")

    def initial_params(self, z: Array) -> Any:
        params: dict[str, Any] = {}
        if self._noisy():
            params["noise.variance"] = Positive(step_variance(z).squeeze() / 3)
        for name, component in self._named().items():
            params |= _prefixed(component.parameters(z), name)
        if unknown := [name for name in self.overrides if name not in params]:
            raise ValueError(f"params names {unknown[0]!r}; the model has {', '.join(params)}.")
        return with_fixed_as_leaves(as_parameters(params | self.overrides))

    def _blocks(self, params: dict[str, Array]) -> tuple[dict[str, Block], str | None]:
        """The block of each component, and a description of any clash between two of them.

        The data determine only the sum of two waves of one frequency. So one of the two starts at
        zero if its component allows that, which loses no generality. Otherwise they clash.
        """
        named = self._named()
        blocks = {name: component.block(_own(params, name)) for name, component in named.items()}
        for name, block in blocks.items():
            A, Q, H = (np.shape(a) for a in block[:3])
            if len(H) < 2 or not A[-2:] == Q[-2:] == 2 * H[-1:]:
                raise ValueError(
                    f"The block of {name} needs A (k, k), Q (k, k) and H (m, k); got {A}, {Q}, {H}."
                )
        if len(widths := {np.shape(block.H)[-2] for block in blocks.values()}) > 1:
            raise ValueError(f"The components of a sum must measure as many columns; got {widths}.")
        flexible = {k: named[k].without_waves(blocks[k], set()) is not None for k in named}
        owners, clash = {}, None
        for name in sorted(named, key=flexible.__getitem__):
            waves = [round(frequency, 12) for frequency in named[name].frequencies()]
            taken = [wave for wave in waves if wave in owners]
            if taken and (block := named[name].without_waves(blocks[name], set(taken))) is not None:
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

        A, Q = (block_diagonal([jnp.asarray(b[i], dtype) for b in blocks]) for i in (0, 1))

        def total(field: str, of_states: bool = True) -> Any:
            """The sum of the blocks' terms, whose last axis is first padded to all the states."""
            terms = []
            for block, count, end in zip(blocks, counts, ends, strict=True):
                if (a := getattr(block, field)) is not None and (count or not of_states):
                    a, margins = jnp.asarray(a, dtype), [(end - count, ends[-1] - end)] * of_states
                    terms.append(jnp.pad(a, [(0, 0)] * (a.ndim - of_states) + margins))
            return sum(terms[1:], terms[0]) if terms else None

        def mask(field: str) -> np.ndarray:
            pairs = zip(counts, blocks, strict=True)
            return np.concatenate([np.full(k, getattr(b, field), bool) for k, b in pairs])

        diffuse, known = mask("diffuse"), mask("known")
        zero = Diagonal(jnp.zeros(len(known), dtype)) if known.any() else None
        noise = params["noise.variance"] if self._noisy() else jnp.zeros((), dtype)
        return StateSpaceModel(
            A=A,
            Q=Q,
            H=total("H"),
            R=noise if m == 1 else Diagonal(jnp.broadcast_to(noise, m)),
            state_offset=total("state_offset"),
            measurement_offset=total("measurement_offset", of_states=False),
            P0=Prior(zero, diffuse=diffuse & ~known, stationary=~diffuse & ~known),
        )

    def other_starts(self, z: Array) -> list[Any]:
        terms = self._named().items()
        changes = [_prefixed(other, name) for name, term in terms for other in term.other_starts(z)]
        # A user who has chosen a start for any of these parameters gets only that start.
        changes = [change for change in changes if not change.keys() & self.overrides.keys()]
        first = self.initial_params(z) if changes else {}
        return [first | as_parameters(change) for change in changes]

    def check_data(self, z: Array) -> Status:
        return failure(Cause.CONSTANT, (jnp.nanmax(z, (0, 1)) == jnp.nanmin(z, (0, 1))).any())

    def _only_dynamic_term(self) -> Term | None:
        """The one term that is not a plain regression, if there is just one."""
        terms = [term for term in self.components if term.plain_regressors() is None]
        return terms[0] if len(terms) == 1 else None

    def simplify(self, z: np.ndarray) -> tuple[Spec, Any]:
        if (dynamic := self._only_dynamic_term()) is None:
            return self, z
        simpler, series = dynamic.simplify(z)
        if series is z:
            return self, z

        def in_step(term: Term) -> Term:
            X = term.plain_regressors()
            return term.with_rows(placed_like(dynamic.simplify(np.asarray(X)[None])[1][0], X))

        terms = (simpler if term is dynamic else in_step(term) for term in self.components)
        return Sum(tuple(terms), self.overrides), series

    def recursion(self, z: np.ndarray) -> Chandrasekhar | None:
        # Any other kind of parameter could make the AR part explosive, which only the filter sees.
        chosen = [a for name, a in self.overrides.items() if name.endswith((".ar", "_ar"))]
        stationary, term = all(type(a) is StationaryAR for a in chosen), self._only_dynamic_term()
        return term.recursion(z) if stationary and term is not None else None

    def widen(self) -> tuple[Spec, Nesting] | None:
        (name, term), *others = self._named().items()
        if others or self.overrides or (widened := term.widen()) is None:
            return None
        wider, nesting = widened
        lengths = tuple((f"{name}.{key}", own, wide) for key, own, wide in nesting.lengths)
        return Sum((wider,), {}), nesting._replace(lengths=lengths)

    def takes_any_length(self) -> bool:
        # The only arrays that ready-made components hold are their regressors and times.
        has_rows = any(np.ndim(leaf) for leaf in jax.tree.leaves(self.components))
        return all(map(is_ready_made, self.components)) and not has_rows

    def freeze(self, data: FitData) -> Spec:
        users = {name: c for name, c in self._named().items() if not is_ready_made(c)}
        if all(isinstance(component, _Frozen) for component in users.values()):
            return self
        with working_precision(self, data) as dtype:
            shape = (1, *data.z.shape[1:]) if data.mode == "each" else data.z.shape
            z = jax.ShapeDtypeStruct(shape, dtype)
            starts = {name: Snapshot.of(c.parameters, (z,), dtype) for name, c in users.items()}

            def starting_values(z: Array) -> dict[str, Any]:
                params = {f"{n}.{k}": a for n, start in starts.items() for k, a in start(z).items()}
                return paramax.unwrap(cast(as_parameters(params | self.overrides), dtype))

            return self._freeze_blocks(starts, eqx.filter_eval_shape(starting_values, z), dtype)

    def _freeze_blocks(self, starts: dict[str, Snapshot], shapes: Any, dtype: Any) -> "Sum":
        """Freeze the user's components. `starts` holds any snapshots of their `parameters`."""

        def frozen(name: str, component: Any) -> Term:
            if is_ready_made(component):
                return component
            block = Snapshot.of(component.block, (_own(shapes, name),), dtype)
            return _Frozen(component.name, component.noise, starts.get(name), block)

        return Sum(tuple(frozen(*pair) for pair in self._named().items()), self.overrides)

    def parts(self, params: Any) -> dict[str, Part]:
        parts, end, dtype = {}, 0, jnp.result_type(*params.values())
        blocks, clash = self._blocks(params)
        if clash:
            raise ValueError(
                f"The components {clash}, so the data cannot tell them apart. Drop one of them, or "
                "write a season as kf.models.fourier, which leaves such a harmonic to the other."
            )
        for name, block in blocks.items():
            H, offset = jnp.asarray(block.H, dtype), block.measurement_offset
            states = slice(end, end := end + H.shape[-1])
            parts[name] = Part(states, H, jnp.asarray(0 if offset is None else offset, dtype))
        return parts

    def may_be_collinear(self) -> bool:
        return sum(component.count_regressors() for component in self.components) > 1

    def count_arma_terms(self, lags: int) -> int:
        count = 0
        for name, component in self._named().items():
            for key, own in _prefixed(component.arma_lags(), name).items():
                given = self.overrides.get(key)
                free = True if given is None else given._movable().reshape(len(own), -1).any(-1)
                count += int((free & (own <= lags)).sum())
        return count

    def for_new_data(self, given: dict[str, Any], fitted: Timeline, new: Timeline) -> Spec:
        components = tuple(term.for_new_data(given, fitted, new) for term in self.components)
        refuse_unused(given)
        return Sum(components, self.overrides)

    def align(self, timeline: Timeline, future: Future | None = None) -> tuple[Spec, Any]:
        components, inputs = [], []
        for component in self.components:
            rows = component.rows(timeline, future)
            shared, stacked = (None, None) if rows is None else share_or_stack(rows)
            components.append(component.with_rows(shared))
            inputs.append(stacked)
        refuse_unused({} if future is None else future.given)
        differ = any(rows is not None for rows in inputs)
        return Sum(tuple(components), self.overrides), SeriesRows(tuple(inputs)) if differ else None

    def bind(self, inputs: Any) -> Spec:
        if not isinstance(inputs, SeriesRows):
            return self
        pairs = zip(self.components, inputs.by_component, strict=True)
        return Sum(tuple(c if a is None else c.with_rows(a) for c, a in pairs), self.overrides)


@compiled
def _model(spec: Sum, params: dict[str, Array]) -> StateSpaceModel:
    return plain_arrays(spec.build(params, None))
