"""The machines that a kit can be built for, and the system packages that each must already have."""

from typing import Literal, NamedTuple

import msgspec

SUPPORTED_PYTHON_VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")  # ONNX Runtime has no 3.15 wheel yet
Architecture = Literal["aarch64", "x86_64"]


class SystemRequirement(NamedTuple):
    """An apt package that the target needs."""

    package: str
    component: Literal["gateway", "gpu"]  # what cannot run without it
    path_pattern: str  # a glob, relative to the root, that matches if the package is installed


class KitTarget(msgspec.Struct, frozen=True):
    """The platform that a kit installs on. The field names are keys in kit.json."""

    architecture: Architecture
    python: str
    glibc: int = 28  # the minor version of the oldest glibc 2.x that the wheels must run on
    jetpack: int | None = None

    def __str__(self) -> str:
        system = f"JetPack {self.jetpack}" if self.jetpack else "Linux"
        return f"{system} ({self.architecture}, Python {self.python})"

    @property
    def platform_tags(self) -> list[str]:
        """Every wheel platform tag that the target supports. pip needs each one listed."""
        prefixes = [*(f"manylinux_2_{minor}" for minor in range(self.glibc, 16, -1)), "manylinux2014"]
        return [f"{prefix}_{self.architecture}" for prefix in prefixes]

    @property
    def version_constraints(self) -> list[str]:
        """Extra requirements. On ARM, ONNX Runtime 1.19 to at least 1.24 aborts if any cores are offline."""
        if self.architecture != "aarch64":
            return []
        return ["onnxruntime==1.18.1", "numpy<2"] if self.python == "3.10" else ["onnxruntime>=1.32"]

    def get_system_requirements(self, local_broker: bool) -> list[SystemRequirement]:
        """Return the packages that the target needs, including Mosquitto if `local_broker` is true."""
        python = f"python{self.python}"
        requirements = [SystemRequirement(python, "gateway", f"usr/bin/{python}")]
        if local_broker:
            requirements.append(SystemRequirement("mosquitto", "gateway", "usr/sbin/mosquitto"))
        if self.jetpack:
            requirements += [
                SystemRequirement("nvidia-jetpack", "gpu", "usr/local/cuda-*/bin/nvcc"),
                SystemRequirement("nvidia-jetpack", "gpu", "usr/local/cuda-*/targets/*/include/curand.h"),
                SystemRequirement("nvidia-jetpack", "gpu", "usr/local/cuda-*/targets/*/lib/libnvrtc.so.*"),
                SystemRequirement("python3-libnvinfer", "gpu", "usr/lib/python3*/dist-packages/tensorrt"),
                SystemRequirement("g++", "gpu", "usr/bin/g++"),
                SystemRequirement("python3-dev", "gpu", f"usr/include/{python}/Python.h"),
            ]
        if self.jetpack == 6:
            requirements.append(
                SystemRequirement("nvidia-l4t-dla-compiler", "gpu", "usr/lib/*/*/libnvdla_compiler.so")
            )
        return requirements


JETPACK_TARGETS = {
    6: KitTarget("aarch64", python="3.10", glibc=35, jetpack=6),
    7: KitTarget("aarch64", python="3.12", glibc=39, jetpack=7),
}
