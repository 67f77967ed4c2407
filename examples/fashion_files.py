"""The files of Fashion-MNIST, which is by Zalando Research, under the MIT licence."""

import urllib.request
from pathlib import Path

SOURCE = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def download(data: Path) -> None:
    for name in FILES:
        if not (data / name).exists():
            print(f"downloading {SOURCE}/{name}")
            data.mkdir(parents=True, exist_ok=True)
            # Under another name first, so that half a file is never taken for the whole.
            Path(urllib.request.urlretrieve(f"{SOURCE}/{name}", data / f"{name}.part")[0]).rename(data / name)


def columns(part: str) -> list[str]:
    """The images and labels of "train" or "t10k"."""
    return [f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"]
