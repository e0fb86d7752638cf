"""Where secrets are usually kept. A confined worker finds these places empty."""

import glob
import os
from pathlib import Path

_IN_HOME = (
    *(".ssh", ".gnupg", ".pki", ".password-store", ".local/share/keyrings", ".Xauthority"),
    *(".config", ".aws", ".azure", ".kube", ".docker", ".oci", ".terraform.d", ".vault-token"),
    *(".netrc", ".git-credentials", ".gitconfig", ".pypirc", ".npmrc", ".pip", ".condarc"),
    *(".cargo/credentials*", ".pgpass", ".s3cfg", ".boto", ".databrickscfg", ".modal.toml"),
    *(".anthropic", ".openai", ".claude*", ".codex", ".gemini", ".kaggle", ".ray", ".jupyter"),
    *(".huggingface", ".cache/huggingface/*token*", ".mozilla", ".thunderbird", ".secrets*"),
    # People export keys in their shell's files, and type them at its prompt.
    *(".bashrc", ".bash_*", ".profile", ".zshrc", ".zshenv", ".zprofile", ".*_history"),
    *(".local/share/fish", ".ipython"),
)
_IN_SYSTEM = (
    *("/run/user", "/run/secrets", "/run/credentials", "/run/systemd"),
    *("/etc/shadow*", "/etc/gshadow*", "/etc/ssh", "/etc/ssl/private"),
)
_IN_PROJECT = (".env", ".env.*", ".envrc")
_NAMED_BY = (
    *("ANTHROPIC_CONFIG_DIR", "ANTHROPIC_IDENTITY_TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AZURE_FEDERATED_TOKEN_FILE"),
    *("HF_TOKEN_PATH", "KUBECONFIG", "NETRC", "XDG_CONFIG_HOME"),
)


def secret_places() -> list[str]:
    """Files and folders that exist, by their paths without links."""
    home, here = os.path.expanduser("~"), Path(os.path.realpath(os.curdir))
    found = [path for name in _IN_HOME for path in glob.glob(f"{glob.escape(home)}/{name}")]
    found += [path for pattern in _IN_SYSTEM for path in glob.glob(pattern)]
    found += filter(None, map(os.environ.get, _NAMED_BY))
    for folder in (home, here, *here.parents):
        matches = (
            x for name in _IN_PROJECT for x in glob.glob(f"{glob.escape(str(folder))}/{name}")
        )
        found += filter(os.path.isfile, matches)  # A folder named .env is a virtual environment.
    return sorted({path for path in map(os.path.realpath, found) if _can_be_covered(path)})


def _can_be_covered(path: str) -> bool:
    """A history is often a link to /dev/null, and a variable may name anything."""
    return (os.path.isfile(path) or os.path.isdir(path)) and path != "/"
