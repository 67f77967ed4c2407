"""What Oarlock knows about particular libraries, and how it tells a library from the user's code."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from typing import Literal

# Libraries whose import may be shared by forking. `preload` still checks each import as it happens.
SHAREABLE = frozenset(
    """
    PIL accelerate datasets diffusers einops huggingface_hub jax keras lightning lightning_fabric matplotlib
    networkx numpy omegaconf pandas peft pyarrow pydantic pytorch_lightning safetensors scipy sklearn
    sympy tensorflow tf_keras timm tokenizers torch torchaudio torchmetrics torchvision tqdm transformers yaml
    """.split()  # noqa: SIM905
)

# Native code reads variables where Python cannot see it. These prefixes cover what a package's
# compiled parts read as they load, besides those that begin with the package's own name.
_THREADS = ("OMP_", "GOMP_", "KMP_", "MKL", "OPENBLAS_", "GOTO_", "BLIS_", "VECLIB_", "NUMEXPR_", "GFORTRAN_")
_GPU = (
    "CUDA",
    "CUBLAS",
    "CUDNN",
    "NCCL_",
    "NV",
    "HIP_",
    "ROCR_",
    "HSA_",
    "CASK_",
    "PTXAS_",
    "LIBNVVM",
    "LLVM_",
)
_NATIVE_PREFIXES = {
    "numpy": ("NPY_", *_THREADS),
    "torch": (
        *("TORCH", "PYTORCH", "ATEN_", "C10_", "GLOO_", "GLOG_", "KINETO_", "THP_", "DNNL_", "ONEDNN_"),
        *("ACC_", "I_MPI_", "MPI_", "OMPI_", "INTEL_", *_THREADS, *_GPU),
    ),
    "triton": ("LLVM_", "MLIR_"),
    "pyarrow": ("ARROW_", "JE_", "MIMALLOC_", "AWS_"),
    "PIL": ("PILLOW_", "FREETYPE_"),
    "tensorflow": ("TF_", "XLA_", *_THREADS, *_GPU),
    "jaxlib": ("JAX_", "XLA_", "TF_", *_GPU),
}

# Modules that only note the rank when imported: each with the variable that decides, and where
# the function that holds the note lives. `note_rank` does the same in each rank.
RANK_NOTES = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}

# Allocator threads that stop and start around a fork by themselves.
FORK_SAFE_THREADS = ("jemalloc_bg_thd",)

Origin = Literal["standard", "library", "own", "missing"]


def watched_prefixes(packages: Iterable[str], native: Iterable[str]) -> tuple[str, ...]:
    """The prefixes of variables that may have mattered to an import of these packages."""
    prefixes = {package.upper().strip("_") + "_" for package in packages}
    for package in native:
        prefixes.update(_NATIVE_PREFIXES.get(package, _THREADS))
    return tuple(prefixes)


def note_rank(module: str) -> None:
    if (rank := os.environ.get(RANK_NOTES[module])) is not None:
        sys.modules[module].rank_zero_only.rank = int(rank)


def origin_of(package: str, after: object = None) -> tuple[Origin, ModuleSpec | None]:
    """Finds a top-level module without importing it, asking the finders that follow `after`."""
    finders = list(sys.meta_path)
    for finder in finders[finders.index(after) + 1 :] if after in finders else finders:
        if spec := getattr(finder, "find_spec", lambda *_: None)(package, None):
            return classify(spec), spec
    return "missing", None


def classify(spec: ModuleSpec) -> Origin:
    places = [*(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None]
    if places[0] is None:
        return "standard" if spec.origin in ("built-in", "frozen") else "library"
    directory = os.path.dirname(places[0])
    origin = _origin_of_directory(directory)
    # A project may have libraries installed into its own directory.
    is_mixed = origin == "library" and not directory.endswith("-packages")
    return "own" if is_mixed and spec.name.partition(".")[0] not in _installed_in(directory) else origin


@functools.cache
def _installed_in(directory: str) -> set[str]:
    names = set()
    for entry in os.listdir(directory):
        if entry.endswith(".dist-info"):
            with (
                contextlib.suppress(OSError),
                open(f"{directory}/{entry}/RECORD", errors="replace") as record,
            ):
                names |= {line.partition("/")[0].partition(".")[0] for line in record}
    return names


def is_own_directory(directory: str) -> bool:
    return _origin_of_directory(directory) == "own"


@functools.cache
def _origin_of_directory(directory: str) -> Origin:
    standard = os.path.dirname(os.__file__)
    if directory == standard or os.path.basename(directory) == "lib-dynload":
        return "standard"
    if os.path.basename(directory) in ("site-packages", "dist-packages"):
        return "library"
    try:
        return "library" if any(name.endswith(".dist-info") for name in os.listdir(directory)) else "own"
    except OSError:
        return "own"
