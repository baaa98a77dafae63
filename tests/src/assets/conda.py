"""Create a conda-forge environment. Arguments: prefix, download folder, platform (or empty), specs."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def create(prefix: Path, downloads: Path, platform: str, specs: list[str]) -> None:
    # Without the __cuda package the solver picks the CPU builds, on a machine with a GPU too.
    detected = (package.into_generic() for package in VirtualPackage.detect())
    virtual = [package for package in detected if package.name.normalized != "__cuda"]
    gateway = Gateway(cache_dir=downloads / "repodata")
    platforms = [platform, "noarch"] if platform else None
    records = await solve(["conda-forge"], specs, platforms=platforms, gateway=gateway, virtual_packages=virtual)
    await install(records, target_prefix=prefix, cache_dir=downloads / "packages", show_progress=False)


asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:]))
# rattler's worker threads can crash the interpreter while it shuts down.
os._exit(0)
