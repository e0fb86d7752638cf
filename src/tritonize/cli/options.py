"""The arguments and options that mean the same in every command."""

from pathlib import Path
from typing import Annotated

import typer

from tritonize.problem.spec import ProblemSpec, Settings, autocast_name


def _seed(value: int) -> int:
    if value >= 2**63:
        raise typer.BadParameter("PyTorch's seeds have 64 bits. Give one below 2^63.")
    return value


Reference = Annotated[
    str, typer.Argument(metavar="REF", help="The PyTorch code: file.py, or file.py:name.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="SPEC",
        help="An example argument, in place of get_inputs(); repeat it for each. "
        "As in 'bf16[4096,1024]', 'i64[4096]:0..50257' or 0.5. "
        "With --backward, 'f32[8]:grad' marks the ones that get gradients.",
    ),
]
Sweeps = Annotated[
    list[str] | None,
    typer.Option(
        "--sweep",
        metavar="NAME=SIZES",
        help="Several sizes: N=1000,3000, or N=256..8192 for each doubling. N is a size in "
        "--input, or a constant at the top of the file.",
    ),
]
Tf32 = Annotated[bool, typer.Option("--tf32", help="The reference allows TF32 in matmuls.")]
Autocast = Annotated[
    str | None,
    typer.Option(metavar="DTYPE", help="The reference runs under autocast: bf16 or fp16."),
]
Eval = Annotated[bool, typer.Option("--eval", help="Put the module in eval mode.")]
Backward = Annotated[
    bool, typer.Option("--backward", help="The problem is the forward and the backward pass.")
]
Target = Annotated[
    str,
    typer.Option(
        "--target", "-t", metavar="GPU", help="What to compile for when there is no GPU here."
    ),
]
Device = Annotated[
    str,
    typer.Option(metavar="cuda|cpu", help="Where to time. On a CPU, only PyTorch code is timed."),
]
Seed = Annotated[
    int,
    typer.Option(min=0, callback=_seed, metavar="N", help="The seed of the checker's inputs."),
]
ExactShapes = Annotated[
    bool, typer.Option("--exact-shapes", help="Check the example's sizes only.")
]
Finite = Annotated[
    bool, typer.Option("--finite", help="Check no input that holds NaN or infinities.")
]
Rtol = Annotated[
    float | None,
    typer.Option(metavar="X", help="A relative tolerance, in place of the derived one."),
]
Atol = Annotated[
    float | None,
    typer.Option(metavar="X", help="An absolute tolerance, in place of the derived one."),
]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="The limit on one call of a candidate.")
]
MaxAutotune = Annotated[
    bool, typer.Option("--max-autotune", help="Time torch.compile in that mode too.")
]
Csv = Annotated[
    Path | None, typer.Option("--csv", metavar="FILE", help="Write the records as a table.")
]
Llm = Annotated[
    str | None,
    typer.Option(
        "--llm",
        metavar="PROVIDER:MODEL",
        help="Also ask a model: anthropic:MODEL or openai:MODEL. It is sent the reference.",
    ),
]
LlmCommand = Annotated[
    str | None,
    typer.Option(
        "--llm-command",
        metavar="CMD",
        help="In place of --llm: a shell command that reads the prompt and prints the reply.",
    ),
]
Rounds = Annotated[
    int | None, typer.Option(metavar="N", help="The most rounds of asking a model.  [default: 3]")
]
Samples = Annotated[
    int | None, typer.Option(metavar="N", help="Replies a round, asked at once.  [default: 1]")
]
MaxTokens = Annotated[
    int | None,
    typer.Option(metavar="N", help="A model's most tokens a problem, prompts included."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def problem_spec(
    reference: str,
    inputs: list[str] | None,
    tf32: bool,
    autocast: str | None,
    evaluating: bool,
    backward: bool,
) -> ProblemSpec:
    return ProblemSpec.parse(reference, inputs, settings(tf32, autocast, evaluating, backward))


def swept_specs(
    reference: str,
    inputs: list[str] | None,
    sweeps: list[str] | None,
    tf32: bool,
    autocast: str | None,
    evaluating: bool,
    backward: bool,
) -> list[ProblemSpec]:
    """One for each size of the sweeps, or the one problem without them."""
    from tritonize.problem.sweep import swept

    spec = problem_spec(reference, None if sweeps else inputs, tf32, autocast, evaluating, backward)
    return swept(spec, inputs or [], sweeps) if sweeps else [spec]


def settings(tf32: bool, autocast: str | None, evaluating: bool, backward: bool) -> Settings:
    return Settings(tf32, autocast_name(autocast), evaluating, backward)
