"""Whatever befalls a table's file, `Table` reads it or raises a `ValueError` that names it, in little memory."""

import gzip
import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fuzzing import assert_clean, chances, forker, garbled

pytestmark = pytest.mark.frameworks

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
READ = """if True:
    try:
        table = oarlock.Table(sys.argv[1])
    except ValueError as error:
        print("error:", error, file=sys.stderr)
        sys.exit(2 if sys.argv[1] in str(error) else 1)
    print(len(table), len([table[row] for row in (0, -1) if len(table)]))
"""


def npy(shape, descr="|u1", is_fortran=False):
    header = f"{{'descr': '{descr}', 'fortran_order': {is_fortran}, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + IMAGES.tobytes()


def idx():
    return struct.pack(">4B3I", 0, 0, 8, 3, *IMAGES.shape) + IMAGES.tobytes()


def written(writer, **options):
    table = pa.table(
        {
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES),
            "tokens": [[1, 2], [3, 4], [5, 6], [7, 8]],
            "text": ["a", "bc", "", "é"],
            "label": pa.array(["x", "y", "x", "x"]).dictionary_encode(),
            "is_good": [True, False, True, True],
        }
    )
    with writer(file := io.BytesIO(), table.schema, **options) as opened:
        opened.write_table(table)
    return file.getvalue()


FILES = {
    "t.npy": lambda: npy((4, 3, 2)),
    "fortran.npy": lambda: npy((2, 3, 2), ">i2", True),
    "t.idx": idx,
    "t.idx.gz": lambda: gzip.compress(idx(), mtime=0),
    "t.parquet": lambda: written(pq.ParquetWriter),
    "t.arrow": lambda: written(pa.ipc.new_file),
    "lz4.arrow": lambda: written(pa.ipc.new_file, options=pa.ipc.IpcWriteOptions(compression="lz4")),
    "t.arrows": lambda: written(pa.ipc.new_stream),
}


@pytest.fixture
def read(project):
    def read(name, data):
        (project.dir / name).unlink(missing_ok=True)
        (project.dir / name).write_bytes(data)
        return cases.python(READ, name)

    with forker(project, "oarlock.Table") as cases:
        yield read


@pytest.mark.parametrize("name", FILES)
def test_no_damage_crashes_the_reader(read, name):
    whole = FILES[name]()
    assert read(name, whole).status == 0
    endings = [(seed, read(name, garbled(whole, chance))) for seed, chance in enumerate(chances(30))]
    assert_clean([("whole", read(name, whole)), *endings])


def test_the_lengths_in_an_arrow_file_s_footer_are_not_believed(read):
    whole = FILES["t.arrow"]()
    end = len(whole) - 10
    start = end - struct.unpack_from("<i", whole, end)[0]
    # It begins with the places of the batches, and its own length follows it.
    changes = [(at, number) for at in [*range(start, start + 100, 4), end] for number in (-1, 0, 2**31 - 1)]
    assert_clean(
        ((at, number), read("t.arrow", whole[:at] + struct.pack("<i", number) + whole[at + 4 :]))
        for at, number in changes
    )


def test_a_damaged_description_of_tensors_is_placed(read):
    ended = read("t.arrows", FILES["t.arrows"]().replace(b'"shape":', b'"shape"?'))
    assert "t.arrows: column image" in ended.err


def test_a_shape_that_no_table_has_is_refused(read):
    for shape in "(4, 3x, 2)", (4, -3, 2), (2**64, 3, 2), (2**63, 0), (4, 0, 2**63), (1,) * 70:
        ended = read("t.npy", npy(shape))
        assert (ended.status, ended.is_clean) == (2, True), shape
    assert read("t.npy", npy((0, 2**40), is_fortran=True)).out == "0 0\n"
    assert read("t.npy", npy((2**62, 0), is_fortran=True)).status == 2
