"""What kind of computation a problem is, judged by the ATen ops of its reference."""

import re
from collections.abc import Collection

from tritonize.llm.advice import MOVES

_PRODUCT = r"(add|badd|addb)?b?m[mv]|dot|_(grouped|scaled)_mm"
# The first pattern of which each expression matches some op. The hardest part of a kernel is first.
_PATTERNS = (
    ("attention", (r".*attention.*",)),
    ("attention", (r"bmm|baddbmm", r".*softmax")),
    ("convolution", (r".*convolution",)),
    ("fft", (r"_fft.*",)),
    ("matmul", (_PRODUCT,)),
    ("scan", (r"(log)?cum.*",)),
    ("random", (r"rand.*|normal|uniform|bernoulli|.*dropout",)),
    ("normalization", (r".*softmax|.*(layer|group|batch|rms)_norm.*",)),
    ("pooling", (r".*pool.*",)),
    (
        "reduction",
        (r"sum|mean|prod|a?m(ax|in)|arg(max|min)|(var|std).*|any|all|logsumexp|.*norm|.*_loss.*",),
    ),
    ("gather", (r"index.*|gather|scatter.*|embedding.*",)),
    ("sort", (r"sort|topk|kthvalue|median",)),
)
OTHER = "other"


def pattern_of(ops: Collection[str], sparse: bool = False) -> str:
    if sparse:
        return "sparse"
    for name, expressions in _PATTERNS:
        if all(any(re.fullmatch(expression, op) for op in ops) for expression in expressions):
            return name
    if not ops:
        return OTHER
    return "data movement" if MOVES.issuperset(ops) else "elementwise"
