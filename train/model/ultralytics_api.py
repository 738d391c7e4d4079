"""The names that Lowsight uses from ultralytics, imported after its downloads and analytics are disabled."""

# ruff: noqa: E402, F401
from serve.base.environment import configure_ultralytics_environment

configure_ultralytics_environment()

from ultralytics.nn.modules.head import v10Detect
from ultralytics.nn.tasks import DetectionModel, torch_safe_load
from ultralytics.utils import ASSETS, ROOT, YAML
from ultralytics.utils.loss import DFLoss
from ultralytics.utils.tal import TaskAlignedAssigner, bbox2dist, dist2bbox
