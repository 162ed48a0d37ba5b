"""What a component is, and how a sum of them becomes one model."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core.arrays import as_array
from jaxkf.core.precision import compiled
from jaxkf.core.status import Cause, Status, failure
from jaxkf.estimation.coordinates import as_parameters
from jaxkf.estimation.parameters import Parameter, Positive
from jaxkf.estimation.spec import Part, Spec
from jaxkf.kalman.model import Diagonal, Prior, StateSpaceModel
from jaxkf.models.statistics import step_variance


class Block(NamedTuple):
    """A component's k states. Any array may have time as a leading axis."""

    A: Any
    """(k, k)"""
    Q: Any
    """(k, k)"""
    H: Any
    """(m, k)"""
    diffuse: Any = True
    """For all the states or for each, whether it starts diffuse; the others start stationary."""
    state_offset: Any = None
    measurement_offset: Any = None


class _Summable(Spec):
    def __add__(self, other: Any) -> "Sum":
        if not isinstance(other, _Summable):
            return NotImplemented
        left, right = self._sum(), other._sum()
        return Sum(left.components + right.components, {})

    @abc.abstractmethod
    def _sum(self) -> "Sum": ...

    def model(self, params: dict[str, Any]) -> StateSpaceModel:
        """The model at given values of the parameters, named as in a fit's `params`."""
        return _model(self._sum(), {name: as_array(a, name) for name, a in params.items()})


@compiled
def _model(spec: "Sum", params: dict[str, Array]) -> StateSpaceModel:
    return spec.build(params, None)


class Component(_Summable):
    """One term of a sum. Subclass it with a `name`, `parameters` and `block`.

    Settings that fix shapes are static fields; arrays are ordinary ones.
    """

    name: ClassVar[str] = "component"
    noise: ClassVar[bool | None] = None
    """A sum gets measurement noise if a term says True, or if none says False."""

    @abc.abstractmethod
    def parameters(self, z: Float[Array, "B T m"]) -> dict[str, Any]:
        """The starting parameters, for series that have NaN in their gaps. z is traced."""

    @abc.abstractmethod
    def block(self, p: dict[str, Array]) -> Block:
        """The states, at given values of the parameters."""

    def reduced(self, z: np.ndarray) -> tuple[Self, np.ndarray]:
        """For a component alone, a cheaper one and a series with the same likelihood."""
        return self, z

    def reading(self, given: dict[str, Any], rows: int, append: bool) -> Self:
        """The component on other rows. It takes from `given` what is its own."""
        return self

    def on_index(self, index: Any) -> Self:
        """The component for measurements that have this pandas index."""
        return self

    def _sum(self) -> "Sum":
        return Sum((self,), {})

    def start(self, z: Array) -> Any:
        return self._sum().start(z)

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        return self._sum().build(params, inputs)

    def with_params(self, params: Any) -> Spec:
        return self._sum().with_params(params)

    def aligned(self, index: Any) -> Spec:
        return self._sum().aligned(index)


class Sum(_Summable):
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
        return as_parameters(found)

    def _blocks(self, params: dict[str, Array]) -> dict[str, Block]:
        blocks = {}
        for name, component in self._named().items():
            own = {
                k.removeprefix(f"{name}."): a for k, a in params.items() if k.startswith(f"{name}.")
            }
            blocks[name] = component.block(own)
        if len(widths := {np.shape(block.H)[-2] for block in blocks.values()}) > 1:
            raise ValueError(f"The components of a sum must measure as many columns; got {widths}.")
        return blocks

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        if inputs is not None:
            raise ValueError("inputs= is for a build function; kf.models take their data directly.")
        blocks, dtype = list(self._blocks(params).values()), jnp.result_type(*params.values())
        m = np.shape(blocks[0].H)[-2]
        if not any(np.shape(block.A)[-1] for block in blocks):
            blocks.append(Block(np.zeros((1, 1)), np.zeros((1, 1)), np.zeros((m, 1)), False))
        counts = [np.shape(block.A)[-1] for block in blocks]
        ends = np.cumsum(counts)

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

        diffuse = np.concatenate(
            [np.full(k, b.diffuse) for k, b in zip(counts, blocks, strict=True)]
        )
        noise = params["noise.variance"] if self._noisy() else jnp.zeros((), dtype)
        return StateSpaceModel(
            A=total("A", 2),
            Q=total("Q", 2),
            H=total("H", 1),
            R=noise if m == 1 else Diagonal(jnp.broadcast_to(noise, m)),
            state_offset=total("state_offset", 1),
            measurement_offset=total("measurement_offset", 0),
            P0=Prior(diffuse=diffuse, stationary=~diffuse),
        )

    def check(self, z: Array) -> Status:
        return failure(Cause.CONSTANT, (jnp.nanmax(z, (0, 1)) == jnp.nanmin(z, (0, 1))).any())

    def simplified(self, z: np.ndarray) -> tuple[Spec, Any]:
        first, *others = self.components
        component, reduced = (first, z) if others else first.reduced(z)
        return self if reduced is z else Sum((component,), self.replaced), reduced

    def parts(self, params: Any) -> dict[str, Part]:
        found, end, dtype = {}, 0, jnp.result_type(*params.values())
        for name, block in self._blocks(params).items():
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
        return dataclasses.replace(self, replaced=self.replaced | params)

    def with_series(self, given: dict[str, Any], rows: int, *, append: bool) -> Spec:
        left = dict(given)
        components = tuple(component.reading(left, rows, append) for component in self.components)
        if left:
            raise ValueError(f"This model has no use for these {' or '.join(left)}.")
        return dataclasses.replace(self, components=components)

    def aligned(self, index: Any) -> Spec:
        components = tuple(component.on_index(index) for component in self.components)
        return dataclasses.replace(self, components=components)


def check_one_column(z: Array, name: str) -> None:
    """Refuse measurements of several columns."""
    if z.shape[-1] != 1:
        raise ValueError(
            f"{name} is for one column, and z has {z.shape[-1]}. To fit many series, use fit_each."
        )
