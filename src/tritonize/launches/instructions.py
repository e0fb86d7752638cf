"""Read PTX, AMDGCN and Triton's IR for the instructions that matter to speed and portability."""

import re
from collections.abc import Iterable

MATRIX = {
    "tcgen05": r"tcgen05\.mma",
    "wgmma": r"wgmma\.mma_async",
    "mma": r"mma\.(?:sp\S*\.)?sync",
    "mfma": r"v_s?mfma",
}
COPY = {
    "tma": r"cp\.(?:reduce\.)?async\.bulk\.tensor",
    "cp.async": r"cp\.async\.c[ag]\.",
    "load-to-lds": r"global_load_lds_|buffer_load_\w+ .* lds\b",
}

_AMD_BITS = {"byte": 8, "short": 16, "dword": 32}


def used(table: dict[str, str], assembly: str) -> tuple[str, ...]:
    return tuple(name for name, form in table.items() if re.search(rf"\s(?:{form})", assembly))


def widest_load(assembly: str) -> int | None:
    """In bits, from global memory by one thread. A bulk copy belongs to no thread."""
    loads = re.findall(r"\bld(?:\.\w+)*?\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", assembly)
    widths = [int(count or 1) * int(bits) for count, bits in loads]
    copies = re.findall(r"\bcp\.async\.c[ag]\S*\s*\[[^]]*\],\s*\[[^]]*\],\s*(\w+)", assembly)
    widths += [8 * int(size, 0) for size in copies]
    on_amd = r"\b(?:global|buffer|flat)_load_(?:lds_)?[us]?(byte|short|dword)(?:x(\d))?"
    widths += [_AMD_BITS[unit] * int(count or 1) for unit, count in re.findall(on_amd, assembly)]
    return max(widths, default=None)


def parameter_bytes(ptx: str) -> int:
    entry = re.search(r"\.entry\s+\S+?\s*\(([^)]*)\)", ptx)
    end = 0
    for parameter in re.findall(r"\.param[^,]*", entry[1] if entry else ""):
        kind = re.search(r"\.[bfsu](\d+)\b", parameter)
        size = alignment = int(kind[1]) // 8 if kind else 1
        if array := re.search(r"\.align (\d+).*\[(\d+)\]", parameter):
            size, alignment = size * int(array[2]), int(array[1])
        end += -end % alignment + size
    return end


def barriers(ptx: str) -> int:
    """A barrier that is named by a register may be any of the 16."""
    names = re.findall(r"\sbar(?:rier)?(?:\.cta)?\.(?:sync|arrive)\S*\s+([%\w]+)", ptx)
    return max((int(name) + 1 if name.isdigit() else 16 for name in names), default=0)


def dots(ir: str) -> tuple[str, ...]:
    """The operand types of the matrix products: "f16", "tf32", "f32" for IEEE, "scaled"."""
    found = ["scaled"] * ("tt.dot_scaled " in ir)
    for line in re.findall(r"\btt\.dot .*", ir):
        operand = re.search(r": tensor<(?:\d+x)+(\w+)", line)
        name = operand[1] if operand else "?"
        found.append("tf32" if name == "f32" and re.search(r"= (tf32|bf16x)", line) else name)
    return tuple(dict.fromkeys(found))


def mnemonics(inline: Iterable[str]) -> list[str]:
    text = re.sub(r"//.*|@!?[%$]?\w+", "", "\n".join(inline))
    return list(dict.fromkeys(re.findall(r"(?:^|[;{}])\s*([a-z][\w.:]*)", text, re.MULTILINE)))


def inline_assembly(ir: str) -> tuple[str, ...]:
    texts = re.findall(r'tt\.elementwise_inline_asm "([^"]*)"', ir)
    plain = (re.sub(r"\\([0-9A-F]{2})", lambda code: chr(int(code[1], 16)), t) for t in texts)
    return tuple(dict.fromkeys(text for text in plain if text.strip()))
