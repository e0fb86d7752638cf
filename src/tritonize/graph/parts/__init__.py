"""The ops that only autograd runs, each as a few that the compiler lowers.

Statistics and masks become values of their own, so that the cut between the passes can save them
and compute the rest again. A rule returns NotImplemented, before it records anything, to leave its
op whole.
"""

from tritonize.graph.parts import likelihoods, norms, placing
from tritonize.graph.parts.steps import Rule

RULES: dict[str, Rule] = {**norms.RULES, **likelihoods.RULES, **placing.RULES}
"""By ATen name. A name with its overload goes before the bare one."""
