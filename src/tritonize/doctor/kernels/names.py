"""What a kernel's name says: which kernel it is in another tool's spelling, and who wrote it."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from tritonize.doctor.kernels.record import Kernel

Origin = Literal["triton", "library", "cuda"]

_LIBRARY = re.compile(
    r"\b(at|native|at_cuda_detail|c10|cub|thrust|cudnn|cublasLt|cusparse|pytorch_flash)::"
    r"|cublas|cudnn|cusparse|cusolver|cutlass_\d|xmma|nvjet|fmha_cutlass|splitKreduce_kernel"
    r"|^(void )?(maxwell|volta|turing|ampere|hopper|magma)_|implicit_convolve|gemv2[NT]_kernel"
    r"|\b(regular|vector)_fft"
    # ncu drops namespaces by default, which leaves ATen's types and its families of kernels.
    r"|TensorIterator|OffsetCalculator|TensorInfo<|PhiloxCudaState|TensorListMetadata|ReduceOp<"
    r"|\b(vectorized|unrolled|index|distribution)_elementwise_|\belementwise_kernel<\d+, \d"
    r"|\bcunn_|\bsoftmax_warp_|\bvectorized_layer_norm|RowwiseMoments|CatArrayBatchedCopy"
)
_MATRIX_PRODUCT = re.compile(
    r"gemm|mat(rix)?_?mul|(?<![a-z])(b|add)?mm(?![a-z])|attention|attn|fmha|nvjet", re.IGNORECASE
)
# Inductor names pointwise kernels and reductions after the operations around them.
_NO_MATRIX_PRODUCT = re.compile(r"gemv|^triton_(poi|red|per|for)_|softmax|reduc", re.IGNORECASE)
_BUILTINS = {
    **{"v": "void", "b": "bool", "c": "char", "a": "signed char", "h": "unsigned char"},
    **{"s": "short", "t": "unsigned short", "i": "int", "j": "unsigned int", "l": "long"},
    **{"m": "unsigned long", "x": "long long", "y": "unsigned long long"},
    **{"f": "float", "d": "double"},
}
_QUALIFIERS = {"P": "{} *", "R": "{} &", "K": "const {}"}
_LONGEST = 4096


def origin(kernel: Kernel) -> Origin:
    """Whose advice fits.

    Triton exports a bare name where C++ has a signature, launches whole warps, and takes all its
    shared memory at launch.
    """
    if kernel.triton or kernel.name.startswith("triton_"):
        return "triton"
    if _LIBRARY.search(kernel.name[:_LONGEST]):
        return "library"
    like_triton = (
        kernel.triton is None
        and kernel.name.isidentifier()
        and kernel.block_threads
        and kernel.block_threads % 32 == 0
        and not kernel.static_shared_bytes
    )
    return "triton" if like_triton else "cuda"


def multiplies_matrices(kernel: Kernel) -> bool:
    if kernel.multiplies_matrices is not None:
        return kernel.multiplies_matrices
    # Libraries put the real name in a template argument.
    name = kernel.name if origin(kernel) == "library" else identity(kernel.name).function
    return bool(_MATRIX_PRODUCT.search(name)) and not _NO_MATRIX_PRODUCT.search(name)


@dataclass(frozen=True)
class Identity:
    """What is left of a name whichever tool printed it: no namespaces, casts or parameters."""

    function: str
    numbers: tuple[str, ...]
    words: frozenset[str]
    partial: bool
    """Whether some template arguments, or all, are left out."""

    def matches(self, other: "Identity") -> bool:
        return self.function == other.function and (self._within(other) or other._within(self))

    def _within(self, other: "Identity") -> bool:
        # `in` moves an iterator on, so the numbers must come in the same order.
        theirs = iter(other.numbers)
        some = self.partial and all(number in theirs for number in self.numbers)
        return self.words <= other.words and (some or self.numbers == other.numbers)


@functools.lru_cache(maxsize=4096)
def identity(name: str) -> Identity:
    plain = re.sub(r"\(anonymous namespace\)::|<?unnamed>::", "", name[:_LONGEST])
    function, arguments, depth = "", "", 0
    for token in re.findall(r"[\w$]+|\S", plain):
        if token == "(" and depth == 0:
            break
        if token in ("<", ">"):
            depth = depth + 1 if token == "<" else max(depth - 1, 0)
        elif depth > 0:
            arguments += f" {token}"
        elif token[-1].isalnum() or token[-1] == "_":
            function, arguments = token, ""
    arguments = re.sub(r"\( [\w :]+ \)(?= (- )?\d)|\b\w+ : :", "", arguments)
    tokens = [{"true": "1", "false": "0"}.get(t, t) for t in re.findall(r"\w+", arguments)]
    numbers = tuple(token.rstrip("uUlL") for token in tokens if token[0].isdigit())
    words = frozenset(token for token in tokens if not token[0].isdigit())
    return Identity(function or name, numbers, words, not tokens or "..." in plain)


def demangled(symbol: str) -> str:
    """A C++ symbol's name and template arguments. What this cannot spell becomes `...`.

    The C++ runtime's demangler is missing on some systems, and crashes on damaged symbols.
    """
    if not symbol.startswith("_Z"):
        return symbol
    parser = _Demangler(symbol[2:_LONGEST].removeprefix("L"))
    try:
        return parser.item(top=True)
    except (ValueError, RecursionError):
        return "::".join(parser.outermost) + "<...>" if parser.outermost else symbol


class _Demangler:
    """The part of the Itanium ABI's grammar that names most kernels."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.outermost: list[str] = []

    def take(self, pattern: str) -> str:
        match = re.match(pattern, self.text)
        if not match:
            return ""
        self.text = self.text[match.end() :]
        return match[0]

    def items(self, top: bool = False) -> list[str]:
        found = []
        while not self.take("E"):
            found.append(self.item(top))
        return found

    def item(self, top: bool = False) -> str:
        if self.take("N"):
            return "::".join(filter(None, self.items(top)))
        if self.take("J"):
            return ", ".join(self.items())
        if self.take("L(?=[0-9]+[A-Za-z_])" if top else "St"):
            return self.item(top)
        if self.take("L"):
            self.item()
            value = self.take("n?[0-9]+E")
            if not value:
                raise ValueError(self.text)
            return value[:-1].replace("n", "-")
        if qualifier := self.take("[PRK]"):
            return _QUALIFIERS[qualifier].format(self.item())
        if builtin := self.take(f"[{''.join(_BUILTINS)}]"):
            return _BUILTINS[builtin]
        name = "..." if self.take("[ST][0-9A-Z]*_") else self.identifier(top)
        return f"{name}<{', '.join(self.items())}>" if self.take("I") else name

    def identifier(self, top: bool) -> str:
        length = int(self.take("[0-9]{1,4}"))
        if not 0 < length <= len(self.text):
            raise ValueError(self.text)
        name, self.text = self.text[:length], self.text[length:]
        if name.startswith(("_GLOBAL__N", "_INTERNAL_")):
            return ""
        if top:
            self.outermost.append(name)
        return name
