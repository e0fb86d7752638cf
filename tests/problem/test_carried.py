"""The user's text that goes into a generated file runs there on its own."""

import torch

from tritonize.problem.carried import carried_source


def standalone(problem):
    carried, names = carried_source(problem), {}
    exec("\n".join([*carried.imports, carried.model, carried.inputs]), names)
    assert set(names) - {"__builtins__"} == carried.names
    return names


def test_only_what_the_inputs_need_is_carried(load):
    problem = load("""
        import math, os
        print("not carried")
        torch.manual_seed(1)
        UNUSED = os.sep
        SIZES = [math.isqrt(9)]
        SIZES.append(2)  # the width

        def f(x):
            return x

        def get_inputs():
            return [torch.ones(SIZES)]
    """)
    names = standalone(problem)
    assert set(names) == {"__builtins__", "torch", "math", "SIZES", "get_inputs"}
    assert names["get_inputs"]()[0].shape == (3, 2)
    assert "# the width" in carried_source(problem).inputs


def test_a_model_is_carried_with_its_parts(load):
    names = standalone(
        load("""
            from torch import nn
            WIDTH = 3

            class Block(nn.Linear):
                pass

            class Model(nn.Sequential):
                def __init__(self, depth):
                    super().__init__(*(Block(WIDTH, WIDTH) for _ in range(depth)))

            def get_init_inputs():
                return [2]

            def make_inputs(seed):
                return [torch.ones(5, WIDTH)]
        """)
    )
    assert names["Model"](*names["get_init_inputs"]())(*names["get_inputs"]()).shape == (5, 3)


def test_stated_inputs_become_get_inputs(load):
    names = standalone(load("def f(x, k):\n    return x", "bf16[2,3]", "0.5"))
    x, k = names["get_inputs"]()
    assert (x.shape, x.dtype, k) == ((2, 3), torch.bfloat16, 0.5)
