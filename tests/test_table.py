"""`Table` beside the programs that write its files."""

import gzip
import pickle
import struct
import tempfile
from pathlib import Path

import numpy as np
import oarlock as ol
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.frameworks

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 255, (50, 4, 3), dtype=np.uint8)
LABELS = RANDOM.integers(-9, 9, 50)


@pytest.fixture(autouse=True)
def own_tables(tmp_path, monkeypatch):
    tempfile.gettempdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def assert_holds(table, *columns):
    assert len(table) == len(columns[0])
    for index, expected in enumerate(columns):
        found = np.array([row[index] for row in table])
        np.testing.assert_array_equal(found, expected, strict=True)


def nested(images=IMAGES, labels=LABELS):
    return pa.table({"image": pa.array(images.tolist(), pa.list_(pa.list_(pa.uint8()))), "label": labels})


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet(tmp_path, compression):
    pq.write_table(nested(), tmp_path / "t.parquet", compression=compression, row_group_size=7)
    assert_holds(ol.Table(tmp_path / "t.parquet"), IMAGES, LABELS)
    assert_holds(ol.Table(tmp_path / "t.parquet", ["label", "image"]), LABELS, IMAGES)


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_arrow_with_its_tensor_type(tmp_path, compression):
    table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES), "label": LABELS})
    pyarrow.feather.write_feather(table, tmp_path / "t.arrow", compression=compression, chunksize=7)
    assert_holds(ol.Table(tmp_path / "t.arrow"), IMAGES, LABELS)


def test_what_pandas_writes(tmp_path):
    frame = pd.DataFrame(
        {"x": list(IMAGES[:, 0]), "kind": pd.Categorical(["é", "b"] * 25), "odd": LABELS % 2 == 1}
    )
    frame[LABELS > 0].to_parquet(tmp_path / "t.parquet")
    table, kept = ol.Table(tmp_path / "t.parquet"), LABELS > 0
    assert table.columns == ["x", "kind", "odd"]
    assert_holds(table, IMAGES[kept, 0], np.array(["é", "b"] * 25)[kept], LABELS[kept] % 2 == 1)


def test_what_hugging_face_writes(tmp_path):
    import datasets
    from PIL import Image

    features = {
        "image": datasets.Array2D((4, 3), "uint8"),
        "label": datasets.Value("int64"),
        "png": datasets.Image(),
    }
    columns = {"image": IMAGES, "label": LABELS, "png": [Image.fromarray(each) for each in IMAGES]}
    data = datasets.Dataset.from_dict(columns, datasets.Features(features))
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "saved", num_shards={"train": 3})
    data.to_parquet(tmp_path / "t.parquet")
    for path in "saved/train", "t.parquet":
        table = ol.Table(tmp_path / path)
        assert_holds(table, IMAGES, LABELS)
        assert table[3][2].startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"splits.*train"):
        ol.Table(tmp_path / "saved")


def test_a_directory_is_read_in_the_order_of_its_numbers(tmp_path):
    for part in range(25):
        pq.write_table(nested()[2 * part : 2 * part + 2], tmp_path / f"part-{part}.parquet")
    for other in "_SUCCESS", "._part-1.parquet", "README.md":
        (tmp_path / other).write_text("x")
    assert_holds(ol.Table(tmp_path), IMAGES, LABELS)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("test-00000-of-00001.parquet", "splits"),
        ("val/0.parquet", "splits"),
        ("_delta_log/0.parquet", "old rows"),
    ],
)
def test_a_directory_that_is_not_one_table_is_refused(tmp_path, other, message):
    for name in "train-00000-of-00001.parquet", other:
        ol.Table.write(tmp_path / name, x=LABELS)
    with pytest.raises(ValueError, match=message):
        ol.Table(tmp_path)


def test_partitions_and_mixed_units_are_not_passed_over(tmp_path):
    pq.write_to_dataset(nested(), tmp_path / "parts", partition_cols=["label"])
    with pytest.raises(ValueError, match="label is only in directory names"):
        ol.Table(tmp_path / "parts")
    assert len(ol.Table(tmp_path / "parts", ["image"])) == 50
    (tmp_path / "times").mkdir()
    for unit, name in ("ms", "a.parquet"), ("us", "b"):
        pq.write_table(pa.table({"at": pa.array([1], pa.timestamp(unit))}), tmp_path / "times" / name)
    with pytest.raises(ValueError, match="another unit"):
        ol.Table(tmp_path / "times")


@pytest.mark.parametrize("dtype", ["?", "i1", "<u2", ">i4", "f2", ">f8"])
@pytest.mark.parametrize("order", "CF")
def test_npy(tmp_path, dtype, order):
    np.save(tmp_path / "x.npy", array := IMAGES.astype(dtype, order))
    assert_holds(ol.Table(tmp_path / "x.npy"), array.astype(array.dtype.newbyteorder("=")))


def test_idx_files_are_columns(tmp_path):
    (tmp_path / "images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    (tmp_path / "labels-idx1-ubyte").write_bytes(idx(LABELS.astype("u1")))
    assert_holds(ol.Table(tmp_path), IMAGES, LABELS.astype("u1"))
    np.save(tmp_path / "short.npy", LABELS[:9])
    with pytest.raises(ValueError, match="has 50 rows and short has 9"):
        ol.Table(tmp_path)


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow"])
def test_what_is_written_is_read_by_others(tmp_path, name):
    blobs = [b"\0" * count for count in range(50)]
    file = ol.Table.write(tmp_path / name, image=IMAGES, label=LABELS.astype("f2"), blob=blobs)
    table = pickle.loads(pickle.dumps(ol.Table(file)))
    assert_holds(table, IMAGES, LABELS.astype("f2"))
    assert [row[2] for row in table] == blobs
    read = pq.read_table if name == "t.parquet" else pyarrow.feather.read_table
    assert read(tmp_path / name).to_pydict() == {
        "image": IMAGES.tolist(),
        "label": LABELS.tolist(),
        "blob": blobs,
    }


def test_a_changed_file_is_decoded_again(tmp_path):
    for labels in LABELS, LABELS[::-1]:
        pq.write_table(pa.table({"label": labels}), tmp_path / "t.parquet", compression="none")
        assert_holds(ol.Table(tmp_path / "t.parquet"), labels)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2, None], "column x, row 2: the value is null"),
        ([[1, 2], [3, None]], "column x, row 1: the value is null"),
        ([[1, 2], [3, 4], [5]], "column x, row 2: a list of 1 items follows lists of 2"),
        ([{"a": 1}], "leave it out with `columns`"),
    ],
)
def test_a_bad_value_is_placed(tmp_path, values, message):
    pq.write_table(pa.table({"x": values, "y": range(len(values))}), tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=rf"t\.parquet: .*{message}"):
        ol.Table(tmp_path / "t.parquet")
    assert len(ol.Table(tmp_path / "t.parquet", ["y"])) == len(values)
    with pytest.raises(ValueError, match='no column "z"; the columns are x, y'):
        ol.Table(tmp_path / "t.parquet", ["z"])


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.arrows", "t.npy", "t.idx", "t.idx.gz"])
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, name):
    file = tmp_path / name
    if name == "t.npy":
        np.save(file, IMAGES)
    elif "idx" in name:
        file.write_bytes(gzip.compress(idx(IMAGES)) if name.endswith("gz") else idx(IMAGES))
    elif name == "t.arrows":
        with pa.ipc.new_stream(file, nested().schema) as writer:
            writer.write_table(nested(), 10)
    else:
        ol.Table.write(file, image=IMAGES)
    whole = file.read_bytes()
    assert_holds(ol.Table(file), IMAGES)
    for size in range(0, len(whole), 8):
        file.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=name):
            ol.Table(file)


@pytest.mark.stores
def test_ranks_map_one_copy_and_the_cache_sees_a_change(project):
    project.flow("""
        @ol.task
        def make(first: int) -> ol.File:
            return ol.Table.write(ol.context().workdir / "t.parquet", x=range(first, first + 1000))

        @ol.task(gang=ol.Torch(procs_per_node=3), cache=True)
        def total(data: ol.File) -> int:
            table = ol.Table(data)
            probe.note("maps", files=[line.split()[3:5] for line in open("/proc/self/maps") if "oarlock_tables" in line])
            return sum(int(x) for (x,) in table)

        @ol.workflow
        def main(first: int) -> int:
            return total(make(first))
    """)
    assert project.result("main", "--first", 0)["result"] == sum(range(1000))
    maps = [note["files"] for note in project.notes("maps")]
    assert maps[0]
    assert maps == [maps[0]] * 3
    assert project.result("main", "--first", 1)["result"] == sum(range(1001))


@pytest.mark.s3
def test_a_table_on_s3(project):
    project.flow("""
        @ol.task(gang=ol.Torch(procs_per_node=2))
        def main(url: str) -> list[int]:
            return [int(x) for (x,) in ol.Table(url)]
    """)
    for part in range(2):
        file = ol.Table.write(project.dir / "t.parquet", x=[part, 7])
        project.store.write(f"table/{part}.parquet", Path(file).read_bytes())
    url = f"{project.store.url}table/1.parquet"
    assert project.result("main", "--url", url)["result"] == [1, 7]
    assert project.result("main", "--url", url.rpartition("/")[0])["result"] == [0, 7, 1, 7]


def test_a_table_may_be_larger_than_memory(project, small_cgroup):
    rows = np.arange(8000, dtype="int64").repeat(10_000).reshape(8000, -1)
    ol.Table.write(project.dir / "t.parquet", x=rows)
    project.write(
        "job.py",
        "import oarlock as ol; t = ol.Table('t.parquet'); print(sum(int(t[n][0].min()) for n in range(len(t))))",
    )
    run = project.run("sh", "-c", f"echo $$ > {small_cgroup} && exec python job.py")
    assert int(run.out) == sum(range(8000))
