"""Ready-made state-space models, to sum with `+` and give to `kf.fit`."""

from jaxkf.models.autoregressive import sarima as sarima
from jaxkf.models.autoregressive import var as var
from jaxkf.models.component import Block as Block
from jaxkf.models.component import Component as Component
from jaxkf.models.kinematic import constant_acceleration as constant_acceleration
from jaxkf.models.kinematic import constant_velocity as constant_velocity
from jaxkf.models.regression import regression as regression
from jaxkf.models.statistics import step_variance as step_variance
from jaxkf.models.structural import cycle as cycle
from jaxkf.models.structural import fourier as fourier
from jaxkf.models.structural import local_level as local_level
from jaxkf.models.structural import local_linear_trend as local_linear_trend
from jaxkf.models.structural import seasonal as seasonal
