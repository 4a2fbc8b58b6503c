"""W&B's mode and whether it has a key, from where wandb looks for them. Asking wandb would start its service."""

from __future__ import annotations

import configparser
import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

_HOSTED = ("api.wandb.ai", "api.forge.coreweave.com")  # One service. Older clients default to the first name.


def wandb_setting(name: str) -> str | None:
    """A variable overrides the files that `wandb offline` and `wandb login --host` write."""
    if given := os.environ.get(f"WANDB_{name.upper()}"):
        return given
    users = os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    files = configparser.ConfigParser(interpolation=None)
    for folder in (users, ".wandb" if os.path.exists(".wandb") else "wandb"):
        with suppress(configparser.Error, UnicodeError):
            files.read(Path(folder, "settings"))
    return files.get("default", name, fallback=None)


def has_wandb_key() -> bool:
    if wandb_setting("api_key") or wandb_setting("identity_token_file"):
        return True
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        host = urlsplit(wandb_setting("base_url") or "").netloc
        logins = netrc.netrc(os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")).hosts
        return any(name in logins for name in ([host] if host and host not in _HOSTED else _HOSTED))
    return False
