"""A private Ray on this machine, which listens on loopback and contacts nothing else."""

import contextlib
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from graphdsl.backends.cache import cache_folder


@contextlib.contextmanager
def private_settings() -> Iterator[None]:
    """The environment for such a Ray. Import and start it inside: it reads some of this early."""
    with tempfile.TemporaryDirectory() as home:
        # Even with usage reports off, Ray asks the clouds' metadata addresses where it is running,
        # unless it finds this file in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}", "utf-8")
        settings = {
            "HOME": home,
            "USERPROFILE": home,
            # These two would otherwise move with the home folder.
            "GRAPHDSL_CACHE": str(cache_folder()),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this keeps Ray to loopback on every system.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with mock.patch.dict(os.environ, settings):
            yield
