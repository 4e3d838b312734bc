"""Runs CUDA kernels, unchanged, on the host, and checks them as it goes."""

from graphdsl.backends.cuda.simulator.array import SimulatedArray
from graphdsl.backends.cuda.simulator.driver import SIMULATED_CARD, SimulatedDriver

__all__ = ["SIMULATED_CARD", "SimulatedArray", "SimulatedDriver"]
