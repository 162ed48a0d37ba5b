"""Differentiable Kalman filters and task-parameterized mixtures on JAX."""

from jaxkf import datasets as datasets
from jaxkf.core.gaussian import Gaussian as Gaussian
from jaxkf.core.status import Cause as Cause
from jaxkf.core.status import ConvergenceWarning as ConvergenceWarning
from jaxkf.core.status import NumericalError as NumericalError
from jaxkf.core.status import Status as Status
from jaxkf.estimation.fit import FitResult as FitResult
from jaxkf.estimation.fit import fit as fit
from jaxkf.estimation.parameters import Covariance as Covariance
from jaxkf.estimation.parameters import Free as Free
from jaxkf.estimation.parameters import Positive as Positive
from jaxkf.kalman.filter import FilterResult as FilterResult
from jaxkf.kalman.filter import kalman_filter as kalman_filter
from jaxkf.kalman.likelihood import log_likelihood as log_likelihood
from jaxkf.kalman.model import Diagonal as Diagonal
from jaxkf.kalman.model import Prior as Prior
from jaxkf.kalman.model import StateSpaceModel as StateSpaceModel
from jaxkf.mixture.em import EMResult as EMResult
from jaxkf.mixture.em import em as em
from jaxkf.mixture.frames import Frames as Frames
from jaxkf.mixture.gmm import GMM as GMM
from jaxkf.mixture.gmm import TPGMM as TPGMM
from jaxkf.mixture.gmm import gmr as gmr
