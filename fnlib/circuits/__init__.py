"""Folded probabilistic circuits with exact queries."""

from fnlib.circuits._algebra.integration import integrate
from fnlib.circuits._algebra.product import Scaled, multiply
from fnlib.circuits._data.events import Interval
from fnlib.circuits._graphs.images import poon_domingos, quad_graph, quad_tree
from fnlib.circuits._graphs.regions import Region, RegionGraph, region_graph
from fnlib.circuits._graphs.trees import linear_tree, random_tree
from fnlib.circuits._inspection.plots import plot_graph, plot_history, plot_images
from fnlib.circuits._inspection.summary import summary
from fnlib.circuits._learning.learn import Learned, learn
from fnlib.circuits._learning.structure import (
    chow_liu,
    chow_liu_tree,
    hidden_chow_liu,
    hidden_markov,
)
from fnlib.circuits._model.build import build, shard
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.hmm import HMM
from fnlib.circuits._nodes.discrete import Bernoulli, Binomial, BlockCategorical, Categorical
from fnlib.circuits._nodes.gaussian import Gaussian
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import (
    CP,
    CPTransposed,
    Dense,
    Layer,
    Mixing,
    Monarch,
    Product,
    Tucker,
)
from fnlib.circuits._nodes.logistic import DiscretizedLogistic
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.parametric import LogNormal, Poisson, StudentT
from fnlib.circuits._nodes.semirings import MaxProduct, Semiring, Signed, SumProduct
from fnlib.circuits._nodes.warped_gaussian import WarpedGaussian
from fnlib.circuits._queries.conditional import class_log_posterior, conditional_log_prob
from fnlib.circuits._queries.likelihood import evaluate, log_prob
from fnlib.circuits._queries.posterior import Moments, impute, marginals, moments
from fnlib.circuits._queries.probability import compute_probability
from fnlib.circuits._queries.quantiles import compute_quantiles
from fnlib.circuits._queries.sampling import mpe, sample, sample_conditional
from fnlib.circuits._queries.squared import square
from fnlib.circuits._sequences.build import HMMArrays, build_hmm, get_hmm_arrays, replace_hmm_arrays
from fnlib.circuits._sequences.queries import compute_state_posteriors, decode_states
from fnlib.circuits._serialization.circuits import load, save
from fnlib.circuits._training.em import EM
from fnlib.circuits._training.fit import Fitted, fit
from fnlib.circuits._training.initialise import initialise
from fnlib.circuits._training.progress import Epoch
from fnlib.circuits._training.resizing import grow_circuit, prune_circuit

__all__ = [
    "CP",
    "EM",
    "HMM",
    "Bernoulli",
    "Binomial",
    "BlockCategorical",
    "CPTransposed",
    "Categorical",
    "Circuit",
    "Dense",
    "DiscretizedLogistic",
    "Epoch",
    "Fitted",
    "Gaussian",
    "HMMArrays",
    "Input",
    "Interval",
    "Layer",
    "Learned",
    "LogNormal",
    "MaxProduct",
    "Mixing",
    "Moments",
    "Monarch",
    "MultivariateGaussian",
    "Poisson",
    "Product",
    "Region",
    "RegionGraph",
    "Scaled",
    "Semiring",
    "Signed",
    "StudentT",
    "SumProduct",
    "Tucker",
    "WarpedGaussian",
    "build",
    "build_hmm",
    "chow_liu",
    "chow_liu_tree",
    "class_log_posterior",
    "compute_probability",
    "compute_quantiles",
    "compute_state_posteriors",
    "conditional_log_prob",
    "decode_states",
    "evaluate",
    "fit",
    "get_hmm_arrays",
    "grow_circuit",
    "hidden_chow_liu",
    "hidden_markov",
    "impute",
    "initialise",
    "integrate",
    "learn",
    "linear_tree",
    "load",
    "log_prob",
    "marginals",
    "moments",
    "mpe",
    "multiply",
    "plot_graph",
    "plot_history",
    "plot_images",
    "poon_domingos",
    "prune_circuit",
    "quad_graph",
    "quad_tree",
    "random_tree",
    "region_graph",
    "replace_hmm_arrays",
    "sample",
    "sample_conditional",
    "save",
    "shard",
    "square",
    "summary",
]
