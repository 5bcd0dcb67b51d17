"""The states of an elastic job that do not depend on a framework."""

from roundel.elastic import ObjectState as ObjectState
from roundel.elastic import State as State
