"""Rewrite a graph so that the kernel library does what the compiler cannot derive.

A node that is named after one of the library's functions is a call of it. Capture records those
that stand for one op; the patterns of several ops are found here.
"""

from tritonize.compiler.library.attention import fuse_attention
from tritonize.compiler.library.convolutions import fuse_convolutions
from tritonize.compiler.library.pairs import only_rotates, split_complex
from tritonize.compiler.library.products import group_products
from tritonize.graph.nodes import Graph

FUNCTIONS = {
    "attention_whole": "attended",
    "fft_dft": "transform",
    "fft_convolve": "convolved",
    "spmv_csr": "product",
    "grouped_lists": "product",
    "grouped_ragged": "product",
}
"""Each with a name for its result, where the user gave none."""

VIEWS = {"as_pairs": "pairs", "as_complex": "joined"}
"""Likewise for the views between a complex tensor and its parts."""


def match_library(graph: Graph) -> None:
    fuse_attention(graph)
    group_products(graph)
    has_transform = any(node.name == "fft_dft" for node in graph.nodes)
    if has_transform:
        fuse_convolutions(graph)
    if has_transform or only_rotates(graph):
        split_complex(graph)
