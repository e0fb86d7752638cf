from tritonize.compiler.lower.call import Lowering

LOWERINGS: dict[str, Lowering] = {}
