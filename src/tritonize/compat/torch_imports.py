"""Modules that torch imports late and slowly. A process that forks imports them once, ahead."""

FOR_META_TENSORS = ("torch._dynamo", "torch.fx.experimental.symbolic_shapes")
FOR_COMPILING = ("torch._dynamo", "torch._inductor.compile_fx")
