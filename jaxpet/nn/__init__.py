"""Trainable reconstructions, as Equinox modules."""

from jaxpet.nn.convolution import ConvNet
from jaxpet.nn.em import UnrolledEM
from jaxpet.nn.primal_dual import LearnedPrimalDual
from jaxpet.nn.weights import load, save

__all__ = ["ConvNet", "LearnedPrimalDual", "UnrolledEM", "load", "save"]
