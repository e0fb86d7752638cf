"""The same kernel in several files becomes one, with what each file knows."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tritonize.doctor.kernels.names import identity
from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.profile import Profile

_FEWEST_REGISTERS = 16
"""What Nsight Compute reports for a kernel that ptxas gave fewer."""
_SAME_TIME = 1.25


@dataclass(eq=False)
class Group:
    """The launches of one kernel in one file."""

    name: str
    file: str
    file_us: float
    launches: list[Kernel]
    twin: "Group | None" = None
    """The same kernel in a richer file, which took the launches that it could match."""


def grouped(profiles: Sequence[Profile]) -> list[Group]:
    groups: list[Group] = []
    by_function: dict[str, list[Group]] = defaultdict(list)
    for profile in sorted((p for p in profiles if p.kernels), key=_richness, reverse=True):
        file_us = sum((kernel.time_us or 0) * kernel.launches for kernel in profile.kernels)
        by_name = defaultdict(list)
        for kernel in profile.kernels:
            by_name[kernel.name].append(kernel)
        own = [Group(name, profile.file, file_us, found) for name, found in by_name.items()]
        for group in own:
            _hand_over(group, by_function[identity(group.name).function])
        for group in own:
            if group.launches:
                groups.append(group)
                by_function[identity(group.name).function].append(group)
    return groups


def _richness(profile: Profile) -> tuple[bool, int]:
    first = profile.kernels[0]
    return first.time_us is not None, sum(value is not None for value in vars(first).values())


def _hand_over(group: Group, earlier: list[Group]) -> None:
    own = identity(group.name)
    twins = [other for other in earlier if own.matches(identity(other.name))]
    twins = [other for other in twins if identity(other.name) == own] or twins
    # One of each shape is enough, and keeps thousands of launches from being compared in pairs.
    offers = {_shape(launch): launch for launch in group.launches}
    taken = set()
    for twin in twins:
        group.twin = group.twin or twin.twin or twin
        for place, launch in enumerate(twin.launches):
            same = offers.get(_shape(launch))
            fitting = [same] if same else list(offers.values())[:64]
            for offer in (offer for offer in fitting if _agree(launch, offer)):
                twin.launches[place] = _filled(twin.launches[place], offer)
                taken.add(_shape(offer))
    group.launches = [launch for launch in group.launches if _shape(launch) not in taken]


def _shape(kernel: Kernel) -> tuple:
    return _arch(kernel), kernel.blocks, kernel.block_threads, _registers(kernel)


def _arch(kernel: Kernel) -> str | None:
    return kernel.arch and kernel.arch.rstrip("af")


def _registers(kernel: Kernel) -> float | None:
    return kernel.registers and max(kernel.registers, _FEWEST_REGISTERS)


def _agree(one: Kernel, other: Kernel) -> bool:
    """Another build or another problem size must not lend its figures."""
    if (
        one.time_us
        and other.time_us
        and not 1 / _SAME_TIME < one.time_us / other.time_us < _SAME_TIME
    ):
        return False
    pairs = zip(_shape(one), _shape(other), strict=True)
    return all(a is None or b is None or a == b for a, b in pairs)


def _filled(kernel: Kernel, other: Kernel) -> Kernel:
    known = {name: value for name, value in vars(other).items() if getattr(kernel, name) is None}
    for name in ("sites", "stalls", "block_limits"):
        known[name] = getattr(other, name) | getattr(kernel, name)
    if other.triton:
        known["triton"] = True
    return dataclasses.replace(kernel, **known, cleared=kernel.cleared | other.cleared)
