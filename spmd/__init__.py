"""Sharding-rule inference: how tensors lie on a device mesh, and which collectives that takes."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# In a clone, this folder shadows the installed package, which alone has the compiled core.
__path__ = pkgutil.extend_path(__path__, __name__)

from spmd._core import (
    Collective,
    DistTensorSpec,
    Inference,
    Layout,
    OpCall,
    ProcessMesh,
    ShardingError,
    Signature,
    SignatureBuilder,
    SpmdRule,
    TensorDistAttr,
    UnknownOpError,
    contains_spmd_rule,
    get_spmd_rule,
    infer,
    make_mesh,
    reshard_steps,
    rule_names,
)
from spmd._graph import Graph
from spmd._interop import spec_of
from spmd._modes.dynamic import DistTensor, distribute, record
from spmd._modes.static import trace
from spmd._plan.cluster import Cluster
from spmd._plan.optimize import NoPlanFitsError, optimize
from spmd._plan.plan import Plan, load_plan
from spmd._plan.propagate import propagate
from spmd._report.picture import draw
from spmd._rules.check import RuleReport, check_rule
from spmd._rules.custom import register_rule
from spmd._rules.describe import strategies

from . import models, nn, ops

if TYPE_CHECKING:
    from . import jax as jax
    from . import torch as torch

get_phi_spmd_rule = get_spmd_rule

__all__ = [
    "Cluster",
    "Collective",
    "DistTensor",
    "DistTensorSpec",
    "Graph",
    "Inference",
    "Layout",
    "NoPlanFitsError",
    "OpCall",
    "Plan",
    "ProcessMesh",
    "RuleReport",
    "ShardingError",
    "Signature",
    "SignatureBuilder",
    "SpmdRule",
    "TensorDistAttr",
    "UnknownOpError",
    "check_rule",
    "contains_spmd_rule",
    "distribute",
    "draw",
    "get_phi_spmd_rule",
    "get_spmd_rule",
    "infer",
    "load_plan",
    "make_mesh",
    "models",
    "nn",
    "ops",
    "optimize",
    "propagate",
    "record",
    "register_rule",
    "reshard_steps",
    "rule_names",
    "spec_of",
    "strategies",
    "trace",
]


def __getattr__(name: str) -> Any:
    if name in ("jax", "torch"):
        return importlib.import_module(f"spmd.{name}")
    raise AttributeError(f"module 'spmd' has no attribute {name!r}")
