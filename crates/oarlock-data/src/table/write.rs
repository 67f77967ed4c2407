//! Writes arrays as a Parquet or an Arrow file that other programs read too.

use std::fs::Permissions;
use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{
    ArrayRef, BooleanArray, FixedSizeListArray, LargeBinaryArray, LargeStringArray, RecordBatch,
    RecordBatchWriter,
};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::{Kind, refuse};

const BATCH_BYTES: usize = 4 << 20;
const GROUP_BYTES: usize = 128 << 20;

/// A column. `data` is all its rows in one piece, or each row where they differ in length.
pub struct Given<'a> {
    pub name: String,
    pub kind: Kind,
    pub data: Vec<&'a [u8]>,
}

impl Given<'_> {
    fn array(&self, rows: Range<usize>) -> Result<ArrayRef, ArrowError> {
        use DataType::*;
        let Some(size) = self.kind.row_size() else {
            let binary = LargeBinaryArray::from_iter_values(&self.data[rows]);
            return Ok(if self.kind.dtype == "str" {
                Arc::new(LargeStringArray::try_from_binary(binary)?)
            } else {
                Arc::new(binary)
            });
        };
        let bytes = &self.data[0][rows.start * size..rows.end * size];
        let numbers = [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, Float32, Float64];
        let mut array: ArrayRef = match numbers
            .into_iter()
            .find(|kind| kind.to_string().to_lowercase() == self.kind.dtype)
        {
            Some(kind) => {
                let len = bytes.len() / kind.primitive_width().unwrap_or(1);
                arrow_array::make_array(
                    ArrayData::builder(kind).len(len).add_buffer(Buffer::from_slice_ref(bytes)).build()?,
                )
            }
            None if self.kind.dtype == "bool" => {
                Arc::new(BooleanArray::from(bytes.iter().map(|byte| *byte != 0).collect::<Vec<_>>()))
            }
            None => {
                return Err(ArrowError::InvalidArgumentError(format!(
                    "{} is {}",
                    self.name, self.kind.dtype
                )));
            }
        };
        for len in self.kind.shape.iter().rev() {
            let item = Arc::new(Field::new_list_field(array.data_type().clone(), false));
            array = Arc::new(FixedSizeListArray::try_new(item, *len as i32, array, None)?);
        }
        Ok(array)
    }
}

fn fill(
    mut writer: impl RecordBatchWriter,
    batches: impl Iterator<Item = Result<RecordBatch, ArrowError>>,
) -> Result<(), ArrowError> {
    batches.into_iter().try_for_each(|batch| writer.write(&batch?))?;
    writer.close()
}

/// Readers see the whole file or none.
pub fn write(path: &Path, rows: usize, columns: &[Given<'_>]) -> io::Result<()> {
    let row_size = (columns.iter().flat_map(|column| &column.data).map(|data| data.len()).sum::<usize>()
        / rows.max(1))
    .max(1);
    let batch = |rows: Range<usize>| {
        let arrays = columns.iter().map(|column| Ok((&column.name, column.array(rows.clone())?, false)));
        RecordBatch::try_from_iter_with_nullable(arrays.collect::<Result<Vec<_>, ArrowError>>()?)
    };
    let each = (BATCH_BYTES / row_size).max(1);
    let batches = (0..rows).step_by(each).map(|start| batch(start..rows.min(start + each)));
    let dir = std::path::absolute(path)?.with_file_name("");
    fs_err::create_dir_all(&dir)?;
    let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir)?;
    let out = io::BufWriter::new(file.as_file());
    let written = match path.extension().and_then(|kind| kind.to_str()) {
        Some("parquet") => batch(0..0).and_then(|empty| {
            let settings = WriterProperties::builder()
                .set_compression(Compression::SNAPPY)
                .set_max_row_group_row_count(Some((GROUP_BYTES / row_size).max(1)));
            fill(ArrowWriter::try_new(out, empty.schema(), Some(settings.build()))?, batches)
        }),
        Some("arrow" | "feather") => batch(0..0)
            .and_then(|empty| fill(arrow_ipc::writer::FileWriter::try_new(out, &empty.schema())?, batches)),
        _ => return refuse(path, "a table's name must end in .parquet or .arrow"),
    };
    written.or_else(|error| refuse(path, error))?;
    file.as_file().sync_data()?;
    Ok(file.persist(path).map(drop)?)
}
