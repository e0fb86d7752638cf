"""Which of its parameters a kernel writes through, read from its Triton IR."""

import re

_VALUE = r"%[\w$.-]+(?:#\d+)?"
_STATEMENT = re.compile(r'\s*(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)(.*)')
_WRITES = re.compile(
    r"tt\.(store|atomic_\w+|descriptor_(store|reduce|scatter))"
    r"|ttng\.async_tma_(copy_local_to_global|reduce|scatter)"
)
_READS = re.compile(r"tt\.(load|atomic_\w+|descriptor_(load|gather))|arith\.cmp\w")
_FOLLOW_FIRST = ("tt.addptr", "tt.advance", "tt.make_tensor_ptr", "tt.make_tensor_descriptor")


def written_parameters(ir: str) -> set[int]:
    """The positions of the parameters from which the address of some store derives.

    Writes in inline assembly, and in functions that are not inlined, are not seen.
    """
    header, _, body = ir.partition("tt.func public")[2].partition("\n")
    origins = {name: {k} for k, name in enumerate(re.findall(rf"({_VALUE}):", header))}
    written: set[int] = set()
    branches: list[tuple[int, list[str]]] = []

    def of(*names: str) -> set[int]:
        return set().union(*(origins.get(name, ()) for name in names))

    for line in body.partition("tt.func")[0].splitlines():
        if not (match := _STATEMENT.match(line)):
            continue
        results, op, rest = _results(match[1] or ""), match[2], match[3]
        operands, depth = re.findall(_VALUE, rest), len(line) - len(line.lstrip())
        if _WRITES.fullmatch(op):
            written |= of(operands[0])
        if op == "scf.yield":
            if branches and branches[-1][0] == depth - 2:
                for result, operand in zip(branches[-1][1], operands, strict=False):
                    origins[result] = of(result, operand)
            continue
        branches = [branch for branch in branches if branch[0] < depth]
        if op in ("scf.for", "scf.while"):
            carried = re.findall(rf"({_VALUE}) = ({_VALUE})[,)]", rest)
            origins |= {inner: of(first) for inner, first in carried}
            origins |= {out: of(first) for out, (_, first) in zip(results, carried, strict=False)}
            if op == "scf.while":
                origins |= _loop_body_arguments(body, line, [of(first) for _, first in carried])
            continue
        if op == "scf.if":
            branches.append((depth, results))
        sources = operands[:1] if op in _FOLLOW_FIRST else operands
        loses_address = op == "scf.if" or _READS.fullmatch(op)
        origins |= {result: set() if loses_address else of(*sources) for result in results}
    return written


def _results(text: str) -> list[str]:
    """`%a:2, %b` gives `%a#0`, `%a#1` and `%b`."""
    return [
        f"{name}#{k}" if count else name
        for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", text)
        for k in range(int(count or 1))
    ]


def _loop_body_arguments(body: str, line: str, origins: list[set[int]]) -> dict[str, set[int]]:
    """The body of a `while` gives the carried values new names."""
    indent = line[: len(line) - len(line.lstrip())]
    block = re.search(rf"^{indent}\^bb\d+\((.*)", body.partition(line)[2], flags=re.MULTILINE)
    names = re.findall(rf"({_VALUE}):", block[1]) if block else []
    return dict(zip(names, origins, strict=False))
