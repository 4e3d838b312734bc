"""Run pytest on an emulated aarch64 processor: `python -m stress.arm [pytest's arguments]`.

It needs a Debian host, but not root. The first run unpacks qemu-user, Debian's arm64 Python and
the aarch64 wheels into `.arm/`, and installs nothing on the host. Delete it to update them.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SYSTEM = ROOT / ".arm"
"""The emulated system's root. A program under qemu finds a path here before it tries the host."""
PYTHON = SYSTEM / "usr/bin/emulated-python"

PROCESSOR = "neoverse-n1"
CPUINFO = """\
processor : 0
Features : fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp
CPU implementer : 0x41
CPU part : 0xd0c
"""
"""What Linux says of that processor. LLVM reads it, and qemu before 8.1 would show the host's."""

LAUNCHER = f"""\
#!/bin/sh
bin="${{0%/*}}"
exec "$bin/qemu-aarch64-static" -cpu {PROCESSOR} -L "${{bin%/usr/bin}}" -0 "$0" "$bin/python3" "$@"
"""
"""With -0, `sys.executable` is this script, so the processes that tests start are emulated too."""


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def unpack_debian_packages(architecture: str, *packages: str) -> None:
    """Unpack packages and all that they depend on, with the host's sources and a private state."""
    with tempfile.TemporaryDirectory() as temporary:
        state = Path(temporary)
        state.chmod(0o755)  # Started by root, apt downloads as another user.
        (state / "lists/partial").mkdir(parents=True)
        (state / "status").touch()
        settings = {
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
        }
        apt = ["apt-get", "-qy", *(f"-o{name}={value}" for name, value in settings.items())]
        run(*apt, "update")
        run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
        for package in state.glob("archives/*.deb"):
            run("dpkg-deb", "--extract", package, SYSTEM)


def install_wheels() -> None:
    """Install the project's dependencies and the tests' for the emulated Python."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    version = (SYSTEM / "usr/bin/python3").readlink().name.removeprefix("python")
    run(
        *[sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--no-compile"],
        *[f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 37)],
        "--platform=manylinux2014_aarch64",
        f"--python-version={version}",
        f"--target={SYSTEM / 'usr/lib/python3/dist-packages'}",
        *project["dependencies"],
        *(x for x in project["optional-dependencies"]["test"] if not x.startswith("graphdsl")),
    )


def set_up() -> None:
    shutil.rmtree(SYSTEM, ignore_errors=True)
    unpack_debian_packages(run("dpkg", "--print-architecture").strip(), "qemu-user-static")
    unpack_debian_packages("arm64", "python3", "libstdc++6")
    install_wheels()
    (SYSTEM / "proc").mkdir()
    (SYSTEM / "proc/cpuinfo").write_text(CPUINFO)
    PYTHON.write_text(LAUNCHER)
    PYTHON.chmod(0o755)


def main() -> None:
    if not PYTHON.exists():
        print(f"Unpacking an aarch64 system into {SYSTEM}", flush=True)
        set_up()
    # The host's compiler builds for the host. With none on the path, the simulator's tests skip.
    environment = {name: x for name, x in os.environ.items() if name not in ("CXX", "CI")}
    environment["PATH"] = str(PYTHON.parent)
    os.execve(PYTHON, [str(PYTHON), "-m", "pytest", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
