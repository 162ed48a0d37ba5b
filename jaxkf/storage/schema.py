"""The file format: the name of each kind of object in a file, and the names of its entries.

Every string in `KINDS` is part of the format and must not change. The code is free to change: if
a class or a field is renamed, only its reference here follows, as in `replaced="overrides"` below.
A new kind needs no new format. To add or redefine an entry of an existing kind, raise
`files.FORMAT` and convert the older files in `upgrades.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxkf.core.gaussian import Gaussian
from jaxkf.core.snapshot import Constant
from jaxkf.core.status import Cause, Status, decode, encode
from jaxkf.data.labels import NO_LABELS, Labels, OpaqueLabels
from jaxkf.estimation import adapters, diagnostics, parameters, paths, result
from jaxkf.kalman import filter, forecast, model, online, online_state, smoother
from jaxkf.mixture import factors, frames, gmm, loop, parametric
from jaxkf.models import autoregressive, kinematic, structural
from jaxkf.models.regression import Regression
from jaxkf.models.sum import SeriesRows, Sum
from jaxkf.motion import layout, skill, tracking, via
from jaxkf.storage import fits


class Kind(NamedTuple):
    """How the objects of one class become named entries in a file, and how they come back."""

    cls: type
    write: Callable[[Any], dict[str, Any]]
    read: Callable[[dict[str, Any]], Any]


def by_fields(cls: Any, same: str = "", **renamed: str) -> Kind:
    """The kind for a class whose fields are stored as they are.

    Args:
        cls: a dataclass or a named tuple.
        same: the entries, separated by spaces, whose fields now have the same name in the code.
        **renamed: the other entries, each as `name_in_file="name_in_code"`.
    """
    fields = {name: name for name in same.split()} | renamed

    def write(node: Any) -> dict[str, Any]:
        return {name: getattr(node, fields[name]) for name in sorted(fields)}

    def read(entries: dict[str, Any]) -> Any:
        if entries.keys() != fields.keys():
            raise ValueError(f"a {cls.__name__} has the entries {list(fields)}")
        values = {fields[name]: value for name, value in entries.items()}
        if issubclass(cls, tuple):
            return cls(**values)
        # A constructor may take other arguments than the fields, so it is bypassed, as JAX does.
        node = object.__new__(cls)
        vars(node).update(values)
        return node

    return Kind(cls, write, read)


def _write_status(status: Status) -> dict[str, Any]:
    """Each distinct outcome, with its cause by name, and which of them each member has."""
    code = np.asarray(status.code)
    distinct, which = np.unique(code.reshape(-1, code.shape[-1]), axis=0, return_inverse=True)
    outcomes = [(cause.name, *details) for cause, *details in map(decode, distinct)]
    return {"outcomes": outcomes, "which": which.reshape(code.shape[:-1]).astype(np.int32)}


def _read_status(entries: dict[str, Any]) -> Status:
    codes = [encode(Cause[cause], *details) for cause, *details in entries["outcomes"]]
    return Status(np.take(codes, entries["which"], axis=0))  # pyright: ignore[reportArgumentType]


def _write_online_state(state: online_state.OnlineState) -> dict[str, Any]:
    """The state packs its status with two counters. The file keeps them apart."""
    return _ONLINE.write(state) | {"status": state.status, "counters": state._codes[..., -2:]}


def _read_online_state(entries: dict[str, Any]) -> online_state.OnlineState:
    codes = np.concatenate([entries.pop("status").code, entries["counters"]], axis=-1)
    return _ONLINE.read(entries | {"counters": codes})


def _read_labels(entries: dict[str, Any]) -> Labels:
    """Labels compare by identity, so empty ones must come back as the one `NO_LABELS`."""
    labels = _LABELS.read(entries)
    return NO_LABELS if all(vars(labels)[k] is a for k, a in vars(NO_LABELS).items()) else labels


_LABELS = by_fields(Labels, "index columns series listed matched")
_PACKED = {"numbers": "_numbers", "counters": "_codes", "diffuse": "_diffuse", "at": "_at"}
_ONLINE = by_fields(online_state.OnlineState, "mean cov log_likelihood", **_PACKED)
_MASKED = {"same": "raw log_scale where names", "held": "constant", "unit": "decay"}

KINDS: dict[str, Kind] = {
    "Gaussian": by_fields(Gaussian, "mean cov"),
    "Status": Kind(Status, _write_status, _read_status),
    "Constant": Kind(Constant, lambda a: {"array": a.array}, lambda a: Constant(a["array"])),
    "Labels": _LABELS._replace(read=_read_labels),
    "Unseen": by_fields(OpaqueLabels, "index columns series listed matched"),
    # State-space models
    "StateSpaceModel": by_fields(
        model.StateSpaceModel, "A W Q state_offset H U R measurement_offset x0 P0"
    ),
    "Diagonal": by_fields(model.Diagonal, "variances"),
    "Prior": by_fields(model.Prior, "cov diffuse stationary at"),
    "States": by_fields(filter.States, "mean cov"),
    "FilterResult": by_fields(
        filter.FilterResult, "mean cov predicted innovation gain log_likelihood status"
    ),
    "SmootherResult": by_fields(
        smoother.SmootherResult, "mean cov cross_cov log_likelihood status"
    ),
    "Forecast": by_fields(forecast.Forecast, "mean cov state status"),
    "OnlineState": _ONLINE._replace(write=_write_online_state, read=_read_online_state),
    "Innovation": by_fields(online.Innovation, "mean cov mahalanobis status"),
    # Fitting
    "FitResult": Kind(result.FitResult, fits.write_fit, fits.read_fit),
    "Labelled": by_fields(paths.Labelled, "mean cov labels status"),
    "FittedForecast": by_fields(paths.FittedForecast, "mean cov labels status state"),
    "Test": by_fields(diagnostics.Test, "statistic p_value"),
    "FreeArrays": by_fields(adapters.FreeArrays, "model params"),
    "Absent": by_fields(adapters.MissingCode),
    "ByPath": by_fields(fits.ByPath, "arrays"),
    "Free": by_fields(parameters.Free, **_MASKED),
    "Fixed": by_fields(parameters.Fixed, **_MASKED),
    "Loading": by_fields(parameters.Loading, **_MASKED),
    "Positive": by_fields(parameters.Positive, **_MASKED),
    "Weights": by_fields(parameters.Weights, **_MASKED),
    "Bounded": by_fields(parameters.Bounded, "raw log_scale low high"),
    "StationaryAR": by_fields(parameters.StationaryAR, "raw log_scale"),
    "InvertibleMA": by_fields(parameters.InvertibleMA, "raw log_scale"),
    "Covariance": by_fields(parameters.Covariance, "raw log_scale"),
    "Sum": by_fields(Sum, "components", replaced="overrides"),
    "SeriesRows": by_fields(SeriesRows, each="by_component"),
    "models.level": by_fields(structural.Level),
    "models.trend": by_fields(structural.Trend),
    "models.seasonal": by_fields(structural.Seasonal, "period"),
    "models.fourier": by_fields(structural.Fourier, "period harmonics"),
    "models.cycle": by_fields(structural.Cycle, "period"),
    "models.sarima": by_fields(autoregressive.Sarima, "order seasonal constant"),
    "models.var": by_fields(autoregressive.Var, "order constant"),
    "models.motion": by_fields(kinematic.Kinematic, "derivatives dim from_index dt last labels"),
    "models.regression": by_fields(Regression, "X drifting labels"),
    # Mixtures and movements
    "Frames": by_fields(frames.Frames, "A b columns"),
    "GMM": by_fields(gmm.GMM, "weights means covs"),
    "TPGMM": by_fields(gmm.TPGMM, "weights means covs"),
    "TPMFA": by_fields(factors.TPMFA, "weights means loadings noise"),
    "TPMPPCA": by_fields(factors.TPMPPCA, "weights means loadings noise"),
    "PGMM": by_fields(parametric.PGMM, "weights maps covs"),
    "EMResult": by_fields(
        loop.EMResult, "model log_likelihood history iterations converged collapsed status starts"
    ),
    "EMStep": by_fields(loop.EMStep, "model log_likelihood collapsed status"),
    "Layout": by_fields(layout.Layout),
    "Pose": by_fields(layout.Pose, "order extra"),
    "Skill": by_fields(
        skill.Skill, "model scale shrinkage slack reg spread duration held_out layout columns"
    ),
    "Path": by_fields(skill.Path, "mean cov times relevance layout status columns"),
    "Via": by_fields(via.Via, "phase value cov columns"),
    "Tracking": by_fields(tracking.Tracking, "position velocity acceleration gain status"),
}
