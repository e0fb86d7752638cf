"""Import a file and call it as on a target, to learn what it would launch there."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch.autograd.graph import get_gradient_edge

from tritonize.compat.torch_custom_ops import real_bodies
from tritonize.compat.torch_modes import has_custom_backward
from tritonize.compat.triton_binaries import DoesNotFit
from tritonize.compat.triton_capture import without_benchmarks
from tritonize.errors import InputError
from tritonize.launches.capture import Captured, captured_launches
from tritonize.launches.host import HostTensors, take_for_gpu
from tritonize.port.sources import kernels_in
from tritonize.port.subject import Subject, import_subject, subject_of
from tritonize.problem.errors import is_user_file, shown, user_error, user_line
from tritonize.problem.gradients import gradients_of, results_in, sources
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import tensors_in
from tritonize.records.stamp import provenance
from tritonize.targets import Target

Phase = Literal["import", "forward", "backward"]
Admit = Callable[[Captured], None]

# Where the example is, and where the tensors go that the code makes. The second pair serves code
# that reads a small tensor of its own, such as a seed.
_PLACES = (("meta", "meta"), ("meta", "cpu"), ("cpu", "cpu"))
_CHEAP_BYTES = 64 << 20
_LARGE_BYTES = 256 << 20
_NO_BACKWARD = re.compile(r"no backward|no autograd formula|implement.*backward", re.IGNORECASE)


class TooLargeError(Exception):
    pass


@dataclass
class Recording:
    subject: str = ""
    launches: list[tuple[Phase, Captured]] = field(default_factory=list)
    defined: list[str] = field(default_factory=list)
    """The names of the file's `@triton.jit` functions."""
    notes: list[str] = field(default_factory=list)

    def add(self, forward: Sequence[Captured], backward: Sequence[Captured] = ()) -> None:
        self.launches += [("forward", captured) for captured in forward]
        self.launches += [("backward", captured) for captured in backward]


def record(
    spec: ProblemSpec,
    target: Target,
    take_turn: Callable[[], None],
    admit: Admit,
    real_bytes: int | None = None,
) -> Recording:
    """Call it inside `pretending(target)`. What the file raises becomes an InputError.

    `take_turn` is called before a large example is built in real memory. `admit` sees each
    launch of the call, and may raise DoesNotFit, which comes out here unless the file catches it.
    With `real_bytes` the tensors hold values, and a larger example raises TooLargeError.
    """
    recording = Recording()
    with without_benchmarks():
        subject = _load(spec, target, recording)
        if subject is not None:
            recording.subject = subject.name
            if real_bytes is not None and _example_bytes(subject, weights=True) > real_bytes:
                raise TooLargeError
            place = _forward(subject, target, recording, take_turn, admit, real_bytes is not None)
            going_back = _stated_backward if spec.settings.backward else _any_backward
            going_back(subject, target, place, recording, admit)
    return recording


def _load(spec: ProblemSpec, target: Target, recording: Recording) -> Subject | None:
    with captured_launches(target) as found:

        def excuse(error: BaseException) -> bool:
            """A script goes on to test its kernels' results, which nothing has computed."""
            if found and (place := user_line(error)):
                recording.notes.append(
                    f"{shown(place[0])}:{place[1]} raised {type(error).__name__} at import, after "
                    "a launch that was not run, and was passed over."
                )
            return bool(found)

        with HostTensors(by_name=False):
            module = import_subject(spec, excuse)
        recording.defined = kernels_in(module)
        recording.launches += [("import", captured) for captured in found]
        has_inputs = spec.inputs or any(hasattr(module, n) for n in ("get_inputs", "make_inputs"))
        if found and not has_inputs and not spec.name:
            recording.notes.append("With no example inputs, these are the launches made at import.")
            return None
        return subject_of(spec, module)


def _forward(
    subject: Subject,
    target: Target,
    recording: Recording,
    take_turn: Callable[[], None],
    admit: Admit,
    real: bool,
) -> tuple[str, str]:
    # Autocast passes over meta tensors. A generated file spells out its casts.
    is_foreign = provenance(Path(str(subject.module.__file__))) in ("foreign", "adopted")
    needs_autocast = subject.problem.settings.autocast and is_foreign
    places = list(_PLACES[-1:] if needs_autocast or real else _PLACES)
    while True:
        place = places.pop(0)
        if place[0] == "cpu" and _example_bytes(subject) > _LARGE_BYTES:
            take_turn()
        try:
            with captured_launches(target, admit) as found:
                function, inputs = subject.build(place[0]), subject.inputs(place[0])
                take_for_gpu(tensors_in((function, inputs)))
                with _running(subject, place[1]):
                    function(*inputs)
            break
        except DoesNotFit:
            raise
        except (Exception, SystemExit) as error:
            if not places or not _may_need_values(error, subject):
                advice = "Fix that line, or give inputs that it takes."
                raise user_error(error, f"calling {subject.name}", advice) from error
    if place[0] == "cpu" and not needs_autocast:
        recording.notes.append(
            "The launcher needs real tensors, so it ran on the CPU. No kernel ran: a launch that "
            "depends on an earlier kernel's result may differ on a GPU."
        )
    recording.add(forward=found)
    return place


def _example_bytes(subject: Subject, weights: bool = False) -> int:
    tensors = tensors_in((subject.problem.example, subject.build() if weights else ()))
    return sum(x.numel() * x.element_size() for x in tensors)


def _may_need_values(error: BaseException, subject: Subject) -> bool:
    """A refusal in the file's own words is not worth building a large example for."""
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    return not isinstance(error, InputError) and (
        _example_bytes(subject) <= _CHEAP_BYTES or not is_user_file(raised_in)
    )


@contextlib.contextmanager
def _running(subject: Subject, device: str) -> Iterator[None]:
    with _modes(subject, device), real_bodies(lambda: _modes(subject, device)):
        yield


@contextlib.contextmanager
def _modes(subject: Subject, device: str) -> Iterator[None]:
    with subject.running(device), HostTensors(by_default=not subject.problem.default_device):
        yield


def _any_backward(
    subject: Subject, target: Target, place: tuple[str, str], recording: Recording, admit: Admit
) -> None:
    """Without `--backward`, look for a backward pass of its own. To have none is no fault."""
    with captured_launches(target, admit) as found:
        try:
            function = subject.build(place[0])
            inputs = subject.inputs_with_gradients(place[0])
            take_for_gpu(tensors_in((function, inputs)))
            with _running(subject, place[1]):
                outputs = [x for x in tensors_in(function(*inputs)) if x.grad_fn is not None]
        except DoesNotFit:
            raise
        except Exception:
            return  # It is not meant to be differentiated.
        forward = len(found)
        if not has_custom_backward(outputs):
            return
        try:
            edges = [get_gradient_edge(x) for x in outputs]
            gradients = [torch.empty_like(x) for x in outputs]
            # Given tensors, autograd would leave the modes that pretend before it began.
            with _running(subject, place[1]):
                torch.autograd.backward(edges, gradients)
        except Exception as error:
            if not _NO_BACKWARD.search(str(error)) and type(error) is not NotImplementedError:
                advice = "Its later launches were not compiled."
                recording.notes.append(str(user_error(error, "the backward pass", advice)))
    if len(found) > forward:
        recording.add(forward=found[:forward], backward=found[forward:])


def _stated_backward(
    subject: Subject, target: Target, place: tuple[str, str], recording: Recording, admit: Admit
) -> None:
    """Under `--backward`, the problem's own gradients. A file that fails here does not fit."""
    with captured_launches(target, admit) as found:
        try:
            function, inputs = subject.build(place[0]), subject.inputs(place[0])
            take_for_gpu(tensors_in((function, inputs)))
            with _running(subject, place[1]):
                outputs = results_in(function(*inputs))
                forward = len(found)
                cotangents = [torch.empty_like(x) for x in outputs]
                gradients_of(outputs, sources(function, inputs), cotangents)
        except DoesNotFit:
            raise
        except Exception as error:
            advice = "Fix that, or leave --backward out."
            raise user_error(error, f"the backward pass of {subject.name}", advice) from error
    if len(found) > forward:
        recording.add(forward=found[:forward], backward=found[forward:])
    else:
        recording.notes.append("The backward pass launches no Triton kernel.")
