"""What to call a run. A command's arguments and folders may be secret, so none is kept."""

import re

_LAUNCHERS = re.compile(r"env|numactl|taskset|nice|time|sudo|mpirun|mpiexec|(ba)?sh|python[\d.]*")
_SETTING = re.compile(r"\w+=")
_SCRIPT = re.compile(r"[\w.-]+\.(py|sh)")


def program_name(command: str) -> str:
    """The program's file name or, after a launcher, that of the first script or local program."""
    words = [word.strip("\"'") for word in re.findall(r'"[^"]*"|\S+', command)]
    words = [word for word in words if not _SETTING.match(word)] or [""]
    names = [re.split(r"[/\\]", word)[-1] for word in words]
    if _LAUNCHERS.fullmatch(names[0]):
        for word, name in zip(words[1:], names[1:], strict=True):
            if "=" not in word and (_SCRIPT.fullmatch(name) or word.startswith(("./", "../"))):
                return name[:80] or names[0]
    return names[0][:80] or "the program"
