"""Wait for the program to import torch, then put a recorder beside it."""

from __future__ import annotations

import _thread
import functools
import importlib.util
import os
import signal
import sys
from types import FrameType
from typing import Any, NoReturn

from . import stacks
from .recorder import SIGNAL, Recorder


class _Attachment:
    def __init__(self, folder: str) -> None:
        self._folder, self._main = folder, _thread.get_ident()
        self._recorder: Recorder | None = None
        self._finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_attach(module: Any) -> None:
                load(module)
                if module.__name__ == name and self._recorder is None:
                    self._attach(module)

            spec.loader.exec_module = load_and_attach
        return spec

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._recorder:
            self._recorder.act(frame)

    def _attach(self, torch: Any) -> None:
        if not os.path.isdir(self._folder) or not hasattr(torch, "autograd"):
            return
        self._torch = torch
        self._recorder = Recorder(torch, self._folder, self._main)
        self._yield_to_their_profilers(torch.autograd.profiler)
        os.register_at_fork(after_in_child=self._forked)
        leave = os._exit

        def finish_and_leave(status: int) -> NoReturn:
            """How the children of multiprocessing end."""
            try:
                if self._recorder:
                    self._recorder.finish()
            finally:
                leave(status)

        os._exit = finish_and_leave
        if _thread.get_ident() == self._main:
            self._recorder.act(sys._getframe())

    def _forked(self) -> None:
        parents, self._recorder = self._recorder, None
        if parents is None:
            return
        parents.leave_child()
        self._parents = parents  # Its profiler must not be freed here.
        files = [frame.f_code.co_filename for frame in stacks.frames(sys._getframe())]
        # A profiler does not survive a fork, and loaders' workers are not of interest.
        if not parents.ever_opened and not any("/torch/utils/data/" in file for file in files):
            self._main = _thread.get_ident()
            self._recorder = Recorder(self._torch, self._folder, self._main)

    def _yield_to_their_profilers(self, profiler: Any) -> None:
        """torch.profiler makes one of these `profile`s for each of its cycles."""

        def wrap(kind: type, name: str, before: Any = None, after: Any = None) -> None:
            method = getattr(kind, name)

            @functools.wraps(method)
            def wrapped(instance: Any, *args: Any, **kwargs: Any) -> Any:
                recorder = self._recorder
                ours = recorder is None or (recorder.busy and _thread.get_ident() == self._main)
                first = args[0] if args else kwargs.get("enabled", True)
                if ours or not getattr(instance, "enabled", first):
                    return method(instance, *args, **kwargs)
                if before:
                    before(recorder)
                result = method(instance, *args, **kwargs)
                if after:
                    after(recorder, instance, *args, *kwargs.values())
                return result

            setattr(kind, name, wrapped)

        wrap(profiler.profile, "__init__", before=Recorder.stand_aside)
        wrap(profiler.profile, "__exit__", after=_ended)
        wrap(profiler.profile, "export_chrome_trace", after=_saved)
        wrap(profiler.emit_nvtx, "__enter__", before=Recorder.stand_aside)


def _ended(recorder: Recorder, profile: Any, *rest: Any) -> None:
    recorder.unsaved = profile
    recorder.come_back()


def _saved(recorder: Recorder, profile: Any, path: Any, *rest: Any) -> None:
    recorder.unsaved = None
    if os.path.isfile(path):
        with recorder.working():
            recorder.shelf.add_theirs(path)


def attach(folder: str) -> None:
    attachment = _Attachment(folder)
    signal.signal(SIGNAL, attachment.on_signal)
    sys.meta_path.insert(0, attachment)
    # The sign that this file was reached at all.
    if os.path.isdir(folder):
        open(os.path.join(folder, "python"), "w").close()
